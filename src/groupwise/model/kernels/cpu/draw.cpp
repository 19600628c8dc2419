// Draws each row's token by inverse-CDF sampling, as sampler.py does: first its block of tokens, then within that.
#include <numeric>

#include "kernels.h"

namespace {

constexpr long BLOCK = 256;

// Returns the entry in which `share` of the weights' sum falls, and leaves in `share` how far into it that is. An entry
// of weight 0 is never chosen, unless all are.
long locate(const float* weights, long count, double total, double& share) {
  double left = share * total;
  long last = 0;
  for (long entry = 0; entry < count; entry++) {
    if (weights[entry] > 0) last = entry;
    if (left < weights[entry]) return share = left / weights[entry], entry;
    left -= weights[entry];
  }
  return share = 1, last;
}

}  // namespace

// A row with a NaN or with +infinity gets a log-prob of NaN.
extern "C" void draw_tokens(const float* logits, const double* draws, double temperature, long rows, long width,
                            long* tokens, float* logps) {
  float scale = 1 / temperature;
#pragma omp parallel for if (rows > 1)
  for (long row = 0; row < rows; row++) {
    const float* own = logits + row * width;
    Vector tops = filled(-INFINITY);
    for (long i = 0; i < width; i += LANES) tops = larger(tops, load(own + i, width - i, -INFINITY));
    float top = largest(tops), weights[BLOCK];
    auto weigh = [&](long block) INLINED {
      Vector mass = {};
      for (long i = 0, at = block * BLOCK; i < BLOCK; i += LANES, at += LANES) {
        Vector weight = exponential((load(own + at, width - at, -INFINITY) - top) * scale);
        store(weights + i, weight), mass += weight;
      }
      return sum(mass);
    };
    std::vector<float> masses(blocks(width, BLOCK));
    double total = 0, share = draws[row];  // float32 sums would lose the rarest tokens
    for (long block = 0; block < long(masses.size()); block++) total += masses[block] = weigh(block);
    long block = locate(masses.data(), masses.size(), total, share);
    weigh(block);
    tokens[row] = block * BLOCK + locate(weights, BLOCK, std::accumulate(weights, weights + BLOCK, 0.0), share);
    logps[row] = (own[tokens[row]] - top) * scale - std::log(total);
  }
}
