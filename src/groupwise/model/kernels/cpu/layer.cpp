// The elementwise parts of a Llama-style decoder layer with their gradients, and the whole layer for sampling.
#include "kernels.h"

namespace {

constexpr long WORTH_THREADS = 1 << 14;  // numbers

INLINE float dot(const float* a, const float* b, long size) {
  Vector total = {};
  for (long i = 0; i < size; i += LANES) total += load(a + i, size - i) * load(b + i, size - i);
  return sum(total);
}

INLINE float inverse_rms(const float* x, long width, double epsilon) {
  return 1 / std::sqrt(dot(x, x, width) / width + float(epsilon));
}

}  // namespace

extern "C" void rms_norm(const float* x, const float* weight, double epsilon, long rows, long width, float* out) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
  for (long row = 0; row < rows; row++) {
    const float* own = x + row * width;
    float scale = inverse_rms(own, width, epsilon);
    for (long i = 0, left = width; left > 0; i += LANES, left -= LANES) {
      store(out + row * width + i, load(own + i, left) * scale * load(weight + i, left), left);
    }
  }
}

// `weight_grads` is (parts, width), and each part sums over its own rows.
extern "C" void rms_norm_backward(const float* x, const float* weight, double epsilon, long rows, long width,
                                  const float* grad, float* x_grad, float* weight_grads, long parts) {
#pragma omp parallel for
  for (long part = 0; part < parts; part++) {
    for (long row = rows * part / parts; row < rows * (part + 1) / parts; row++) {
      const float *own = x + row * width, *pull = grad + row * width;
      float scale = inverse_rms(own, width, epsilon), *sums = weight_grads + part * width;
      Vector along = {};
      for (long i = 0, left = width; left > 0; i += LANES, left -= LANES) {
        Vector term = load(pull + i, left) * load(own + i, left) * scale;
        along += term * load(weight + i, left);
        store(sums + i, load(sums + i, left) + term, left);
      }
      float shrink = sum(along) / width * scale;
      for (long i = 0, left = width; left > 0; i += LANES, left -= LANES) {
        Vector value = load(pull + i, left) * load(weight + i, left) - load(own + i, left) * shrink;
        store(x_grad + row * width + i, value * scale, left);
      }
    }
  }
}

// silu(gate) * up
extern "C" void swiglu(const float* gate, const float* up, long size, float* out) {
#pragma omp parallel for if (size > WORTH_THREADS)
  for (long i = 0; i < size; i += LANES) {
    Vector x = load(gate + i, size - i);
    store(out + i, x / (1 + exponential(-x)) * load(up + i, size - i), size - i);
  }
}

extern "C" void swiglu_backward(const float* gate, const float* up, long size, const float* grad, float* gate_grad,
                                float* up_grad) {
#pragma omp parallel for if (size > WORTH_THREADS)
  for (long i = 0; i < size; i += LANES) {
    Vector x = load(gate + i, size - i), sigmoid = 1 / (1 + exponential(-x)), pull = load(grad + i, size - i) * sigmoid;
    store(gate_grad + i, pull * load(up + i, size - i) * (1 + x * (1 - sigmoid)), size - i);
    store(up_grad + i, pull * x, size - i);
  }
}

// The rotary embedding of (tokens, heads, dim), which turns each head's first half with its second. A direction of -1
// turns back, which gives the gradient.
extern "C" void rotate(const float* x, const float* cos, const float* sin, double direction, long tokens, long heads,
                       long dim, float* out) {
#pragma omp parallel for if (tokens * heads * dim > WORTH_THREADS)
  for (long token = 0; token < tokens; token++) {
    for (long i = 0, half = dim / 2, left = half; left > 0; i += LANES, left -= LANES) {
      Vector c = load(cos + token * dim + i, left), s = load(sin + token * dim + i, left) * float(direction);
      for (long at = token * heads * dim + i; at < (token + 1) * heads * dim; at += dim) {
        Vector first = load(x + at, left), second = load(x + at + half, left);
        store(out + at, first * c - second * s, left);
        store(out + at + half, second * c + first * s, left);
      }
    }
  }
}

struct Linear {
  const float *weight, *bias;
  long inputs, outputs;
};

struct Norm {
  const float* weight;  // null where the layer has none
  double epsilon;
};

struct DecoderLayer {
  Linear query, key, value, output, gate, up, down;
  Norm before_attention, before_mlp, of_queries, of_keys;
  Attention attention;
  long is_paired;  // whether the weights are in bfloat16
};

// Runs a layer on a step's hidden states in place, and writes their keys and values to the cache.
extern "C" void decoder_layer(const DecoderLayer* layer, const Pages* pages, const float* cos, const float* sin,
                              float* hidden, float* key_cache, float* value_cache, float* room) {
  const Attention& attention = layer->attention;
  long tokens = pages->tokens, width = layer->query.inputs, cached = layer->key.outputs, dim = attention.dim;
  auto normed = [&](Norm norm, const float* x, long rows, long size, float* out) {
    if (norm.weight) rms_norm(x, norm.weight, norm.epsilon, rows, size, out);
  };
  float *pairs = room, *x = pairs + tokens * std::max({width, layer->output.inputs, layer->down.inputs});
  auto project = [&](Linear linear, const float* from, float* out, bool add = false) {
    Matrix inputs{from, tokens, linear.inputs, linear.inputs, 1};
    long depth = layer->is_paired ? blocks(linear.inputs, 2) : linear.inputs;
    if (layer->is_paired) pair_columns(&inputs, pairs), inputs = {pairs, tokens, depth, depth, 1};
    multiply(inputs, {linear.weight, depth, linear.outputs, 1, depth}, layer->is_paired, linear.bias, out, add);
  };
  float *queries = x + tokens * width, *attended = queries + tokens * layer->query.outputs;
  float *keys = attended + tokens * layer->query.outputs, *values = keys + tokens * cached;
  normed(layer->before_attention, hidden, tokens, width, x);
  project(layer->query, x, queries), project(layer->key, x, keys), project(layer->value, x, values);
  normed(layer->of_queries, queries, tokens * attention.heads, dim, queries);
  normed(layer->of_keys, keys, tokens * attention.key_heads, dim, keys);
  rotate(queries, cos, sin, 1, tokens, attention.heads, dim, queries);
  rotate(keys, cos, sin, 1, tokens, attention.key_heads, dim, keys);
  for (long token = 0; token < tokens; token++) {
    std::copy_n(keys + token * cached, cached, key_cache + pages->places[token] * cached);
    std::copy_n(values + token * cached, cached, value_cache + pages->places[token] * cached);
  }
  paged_attention(&attention, pages, queries, key_cache, value_cache, attended);
  project(layer->output, attended, hidden, true);

  float *gate = queries, *up = gate + tokens * layer->gate.outputs;
  normed(layer->before_mlp, hidden, tokens, width, x);
  project(layer->gate, x, gate), project(layer->up, x, up);
  swiglu(gate, up, tokens * layer->gate.outputs, gate);
  project(layer->down, gate, hidden, true);
}
