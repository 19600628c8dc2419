// The LM head's elementwise work on one tile of logits, as in fused_head.py, without a soft cap.
#include "kernels.h"

// Adds a tile to each row's online softmax. `columns` are the targets, counted from the tile's start.
extern "C" void fold_logits(const float* raw, const long* columns, double scale, long rows, long width, float* chosen,
                            float* peak, float* total, float* moment) {
#pragma omp parallel for
  for (long row = 0; row < rows; row++) {
    const float* own = raw + row * width;
    Vector tops = filled(-1e30f), mass = {}, weighted = {};
    for (long i = 0; i < width; i += LANES) tops = larger(tops, load(own + i, width - i, -1e30f) * float(scale));
    float top = std::max(peak[row], largest(tops));
    for (long i = 0; i < width; i += LANES) {
      Vector shifted = load(own + i, width - i, -1e30f) * float(scale) - top, weight = exponential(shifted);
      mass += weight, weighted += shifted * weight;
    }
    float shift = std::max(peak[row] - top, -1e4f), kept = std::exp(shift);
    moment[row] = (moment[row] + shift * total[row]) * kept + sum(weighted);
    total[row] = total[row] * kept + sum(mass), peak[row] = top;
    if (0 <= columns[row] && columns[row] < width) chosen[row] = own[columns[row]] * float(scale);
  }
}

// Replaces a tile by its gradient.
extern "C" void logits_gradient(float* raw, const long* columns, double scale, long rows, long width,
                                const float* normalisers, const float* entropies, const float* logp_grads,
                                const float* entropy_grads) {
#pragma omp parallel for
  for (long row = 0; row < rows; row++) {
    float* own = raw + row * width;
    for (long i = 0; i < width; i += LANES) {
      Vector logps = load(own + i, width - i) * float(scale) - normalisers[row];
      Vector factor = logp_grads[row] + entropy_grads[row] * (logps + entropies[row]);
      store(own + i, exponential(logps) * factor * -float(scale), width - i);
    }
    if (0 <= columns[row] && columns[row] < width) own[columns[row]] += logp_grads[row] * float(scale);
  }
}
