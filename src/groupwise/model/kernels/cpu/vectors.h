// Arithmetic on the processor's widest vectors of float32, and the small matrix product that all kernels are built on.
#pragma once

#include <immintrin.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

// A tile of a product is ROWS x VECTORS sums, which must fit the registers beside one row of its second factor.
#if defined(__AVX512F__)
constexpr long LANES = 16, ROWS = 8;
#elif defined(__AVX2__) && defined(__FMA__)
constexpr long LANES = 8, ROWS = 4;
#else
#error "the processor has neither AVX2 nor AVX-512"
#endif
constexpr long VECTORS = 3, COLUMNS = VECTORS * LANES;
constexpr long LINE = 16;  // floats in a cache line

using Vector = float __attribute__((vector_size(4 * LANES)));
using Integers = int __attribute__((vector_size(4 * LANES)));

#define INLINED __attribute__((always_inline))
#define INLINE inline INLINED
#define UNROLLED _Pragma("GCC unroll 16")

INLINE long blocks(long size, long block) { return (size + block - 1) / block; }

INLINE Vector filled(float value) { return value - Vector{}; }

INLINE Vector larger(Vector a, Vector b) { return a > b ? a : b; }

// Reads a vector, or its first `count` lanes with `rest` in the others.
INLINE Vector load(const float* from, long count = LANES, float rest = 0) {
  Vector value;
  if (__builtin_expect(count >= LANES, 1)) {
    std::memcpy(&value, from, sizeof value);
    return value;
  }
  Vector part = filled(rest);
  if (count > 0) std::memcpy(&part, from, 4 * count);
  return part;
}

INLINE void store(float* to, Vector value, long count = LANES) {
  if (__builtin_expect(count >= LANES, 1)) {
    std::memcpy(to, &value, sizeof value);
  } else if (count > 0) {
    Vector part = value;
    std::memcpy(to, &part, 4 * count);
  }
}

INLINE float sum(Vector value) {
  float total = 0;
  for (long lane = 0; lane < LANES; lane++) total += value[lane];
  return total;
}

INLINE float largest(Vector value) {
  float top = value[0];
  for (long lane = 1; lane < LANES; lane++) top = std::max(top, value[lane]);
  return top;
}

// e^x to float32's precision: 2^n times a Taylor polynomial. Far below 0 it is exactly 0, and NaN stays NaN.
INLINE Vector exponential(Vector x) {
  constexpr float ROUNDER = 12582912;  // adding it leaves the nearest integer in the low bits
  Vector bounded = x > 88 ? filled(88) : x, rounded = bounded * 1.44269504f + ROUNDER, n = rounded - ROUNDER;
  Vector r = bounded - n * 0.693359375f + n * 2.12194440e-4f, series = filled(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + term;
  return x < -80 ? Vector{} : series * (Vector)(((Integers)rounded + 127) << 23);
}

// Transposes a square of LANES vectors in place.
INLINE void transpose(Vector* square) {
  Integers low;
  UNROLLED for (int lane = 0; lane < LANES; lane++) low[lane] = lane / 2 + lane % 2 * LANES;
  UNROLLED for (long round = 1; round < LANES; round *= 2) {
    Vector zipped[LANES];
    UNROLLED for (long i = 0; i < LANES / 2; i++) {
      zipped[2 * i] = __builtin_shuffle(square[i], square[i + LANES / 2], low);
      zipped[2 * i + 1] = __builtin_shuffle(square[i], square[i + LANES / 2], low + int(LANES / 2));
    }
    UNROLLED for (long i = 0; i < LANES; i++) square[i] = zipped[i];
  }
}

// Returns the sum of each of LANES vectors, which it overwrites.
INLINE Vector sum_of_each(Vector* vectors) {
  Integers even;
  UNROLLED for (int lane = 0; lane < LANES; lane++) even[lane] = 2 * lane;
  UNROLLED for (long count = LANES / 2; count; count /= 2) {
    UNROLLED for (long i = 0; i < count; i++) {
      Vector a = vectors[2 * i], b = vectors[2 * i + 1];
      vectors[i] = __builtin_shuffle(a, b, even) + __builtin_shuffle(a, b, even + 1);
    }
  }
  return vectors[0];
}

// Writes `count` rows of `width` numbers as the columns of a matrix whose rows are `stride` vectors apart.
void to_columns(const float* const* rows, long count, long width, Vector* columns, long stride);
// The reverse, which may add to what the rows hold.
void to_rows(const Vector* columns, long stride, float* const* rows, long count, long width, bool add);

// Returns sum + a * b. With PAIRED, each float's bits are two numbers in bfloat16, and both products are added.
template <bool PAIRED>
INLINE Vector multiply_add(Vector sum, float a, Vector b) {
#ifdef __AVX512BF16__
  if (PAIRED) return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_ps(a), (__m512bh)b);
#endif
  return PAIRED ? filled(NAN) : sum + a * b;
}

// Makes the compiler load a vector once. Under AVX2 a tile fills every register, so g++ would load it for each use.
INLINE Vector in_register(Vector value) {
  if constexpr (LANES == 8) asm("" : "+x"(value));
  return value;
}

// Calls `out(i, j, the sum over k of a(i, k) * b[k * stride + j])` for i < ROWS and j < N.
template <bool PAIRED, long N, class First, class Out>
INLINE void tile_of(long depth, First a, const Vector* b, long stride, Out out) {
  Vector sums[ROWS][N];
  UNROLLED for (long i = 0; i < ROWS; i++) UNROLLED for (long j = 0; j < N; j++) sums[i][j] = Vector{};
  for (long k = 0; k < depth; k++, b += stride) {
    Vector row[N];
    UNROLLED for (long j = 0; j < N; j++) row[j] = in_register(b[j]);
    UNROLLED for (long i = 0; i < ROWS; i++) {
      float factor = a(i, k);
      UNROLLED for (long j = 0; j < N; j++) sums[i][j] = multiply_add<PAIRED>(sums[i][j], factor, row[j]);
    }
  }
  UNROLLED for (long i = 0; i < ROWS; i++) UNROLLED for (long j = 0; j < N; j++) out(i, j, sums[i][j]);
}

// The same for j < `vectors`, which is at most VECTORS.
template <bool PAIRED = false, class First, class Out>
INLINE void tile(long vectors, long depth, First a, const Vector* b, long stride, Out out) {
  if (vectors == 3) return tile_of<PAIRED, 3>(depth, a, b, stride, out);
  if (vectors == 2) return tile_of<PAIRED, 2>(depth, a, b, stride, out);
  tile_of<PAIRED, 1>(depth, a, b, stride, out);
}

// Returns room for `count` vectors, which is the calling thread's until it asks again.
Vector* scratch(long count);
