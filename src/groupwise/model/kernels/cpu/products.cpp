// Matrix products. No sum is split between threads, so their number does not change a result.
#include "kernels.h"

namespace {

constexpr long FEW_ROWS = 2 * COLUMNS;
// A packed block of the second factor stays in a core's own cache.
constexpr long DEEPEST = 384, WIDEST = LANES == 16 ? 8 * COLUMNS : 6 * COLUMNS;

// With few rows, each weight is read once from where it lies, and multiplies a vector that holds one input of each row.
template <bool PAIRED>
void with_few_rows(Matrix x, Matrix weight, const float* bias, float* out, bool add) {
  long depth = x.columns, width = weight.columns, vectors = blocks(x.rows, LANES);
  long tiles = blocks(vectors, VECTORS), at_once = blocks(vectors, tiles), share = ROWS / tiles;
#pragma omp parallel
  {
    const float* from[FEW_ROWS];
    for (long row = 0; row < x.rows; row++) from[row] = x.at(row, 0);
    Vector *inputs = scratch((depth + LANES) * vectors), *sums = inputs + depth * vectors;
    // The inputs of each tile lie together, or the cache would fetch the other tile's with them.
    for (long start = 0; start < vectors; start += at_once) {
      long rows = std::min(at_once * LANES, x.rows - start * LANES);
      to_columns(from + start * LANES, rows, depth, inputs + start * depth, blocks(rows, LANES));
    }
#pragma omp for schedule(static) nowait
    for (long first = 0; first < width; first += LANES) {
      for (long part = 0; part < LANES; part += ROWS) {
        const float* weights[ROWS];
        for (long i = 0; i < ROWS; i++) weights[i] = weight.at(0, std::min(first + part + i, width - 1));
        for (long start = 0; start < vectors; start += at_once) {
          // Each tile fetches its share of the next weights.
          const float* ahead = weights[0] + ROWS * weight.column_stride + (start ? share * depth : 0);
          auto factor = [&](long i, long k) INLINED {
            if (i == 0) __builtin_prefetch(ahead + k * share, 0, 2);
            return weights[i][k];
          };
          auto keep = [&](long i, long j, Vector value) INLINED { sums[(part + i) * vectors + start + j] = value; };
          long taken = std::min(at_once, vectors - start);
          tile<PAIRED>(taken, depth, factor, inputs + start * depth, taken, keep);
        }
      }
      long count = std::min(LANES, width - first);
      for (long cell = 0; bias && cell < count * vectors; cell++) sums[cell] += bias[first + cell / vectors];
      float* to[FEW_ROWS];
      for (long row = 0; row < x.rows; row++) to[row] = out + row * width + first;
      to_rows(sums, vectors, to, x.rows, count, add);
    }
  }
}

// Copies a block into panels of COLUMNS columns, each of which is contiguous.
void pack(Matrix b, Vector* panels) {
  if (b.column_stride != 1) {
    for (long first = 0; first < b.columns; first += COLUMNS) {
      const float* columns[COLUMNS];
      long count = std::min(COLUMNS, b.columns - first);
      for (long j = 0; j < count; j++) columns[j] = b.at(0, first + j);
      to_columns(columns, count, b.rows, panels + first / LANES * b.rows, VECTORS);
    }
    return;
  }
  for (long k = 0; k < b.rows; k++) {
    for (long j = 0; j * LANES < b.columns; j++) {
      __builtin_prefetch(b.at(k + 4, j * LANES), 0, 2);
      panels[(j / VECTORS * b.rows + k) * VECTORS + j % VECTORS] = load(b.at(k, j * LANES), b.columns - j * LANES);
    }
  }
}

// Multiplies `a` by a packed block of `width` columns.
template <bool PAIRED>
void with_panels(Matrix a, const Vector* panels, long width, const float* bias, float* out, long stride, bool add) {
  long depth = a.columns, count = blocks(width, COLUMNS);
  bool is_by_rows = a.column_stride == 1;
  float copy[DEEPEST][ROWS];
  for (long first = 0; first < a.rows; first += ROWS) {
    long height = std::min(ROWS, a.rows - first);
    const float* rows[ROWS];
    for (long i = 0; i < ROWS; i++) rows[i] = a.at(first + std::min(i, height - 1), 0);
    for (long k = 0; !is_by_rows && k < depth; k++) {
      if (height == ROWS)
        std::memcpy(copy[k], a.at(first, k), sizeof copy[k]);
      else
        for (long i = 0; i < ROWS; i++) copy[k][i] = rows[i][k * a.column_stride];
    }
    for (long panel = 0; panel < count; panel++) {
      long column = panel * COLUMNS, left = width - column, vectors = blocks(std::min(left, COLUMNS), LANES);
      float* corner = out + first * stride + column;
      for (long i = 0; i < ROWS; i++) {
        for (long j = 0; j < COLUMNS; j += LINE) __builtin_prefetch(corner + i * stride + j, 1, 3);
      }
      // Each panel fetches its share of the next rows.
      if (is_by_rows) {
        for (long k = panel * LINE; k < depth; k += count * LINE) {
          for (long i = 0; i < ROWS; i++) __builtin_prefetch(a.at(first + ROWS + i, k), 0, 2);
        }
      } else {
        for (long k = panel; k < depth; k += count) __builtin_prefetch(a.at(first + 2 * ROWS - 1, k), 0, 2);
      }
      Vector sums[ROWS][VECTORS];
      auto keep = [&](long i, long j, Vector value) INLINED { sums[i][j] = value; };
      const Vector* b = panels + panel * depth * VECTORS;
      if (is_by_rows)
        tile<PAIRED>(vectors, depth, [&](long i, long k) INLINED { return rows[i][k]; }, b, VECTORS, keep);
      else
        tile<PAIRED>(vectors, depth, [&](long i, long k) INLINED { return copy[k][i]; }, b, VECTORS, keep);
      for (long j = 0; j < vectors; j++) {
        long lanes = left - j * LANES;
        Vector offset = bias ? load(bias + column + j * LANES, lanes) : Vector{};
        for (long i = 0; i < height; i++) {
          float* to = corner + i * stride + j * LANES;
          store(to, sums[i][j] + (add ? offset + load(to, lanes) : offset), lanes);
        }
      }
    }
  }
}

// Returns into how many parts the threads cut the columns. They cut the rows with what is left of their number.
long parts_of_columns(long threads, long rows, long columns) {
  auto cost = [&](long parts) {  // packing a column costs about as much as multiplying 32 rows by it
    return blocks(blocks(columns, COLUMNS), parts) * (blocks(rows, threads / parts) + 32);
  };
  long best = 1;
  for (long parts = 2; parts <= threads; parts++) best = cost(parts) < cost(best) ? parts : best;
  return best;
}

template <bool PAIRED>
void with_many_rows(Matrix a, Matrix b, const float* bias, float* out, bool add) {
#pragma omp parallel
  {
    long threads = omp_get_num_threads(), across = parts_of_columns(threads, a.rows, b.columns);
    long height = blocks(blocks(a.rows, ROWS), threads / across) * ROWS, top = omp_get_thread_num() / across * height;
    long width = blocks(blocks(b.columns, COLUMNS), across) * COLUMNS, left = omp_get_thread_num() % across * width;
    long right = top < a.rows ? std::min(left + width, b.columns) : 0;
    long depth = blocks(blocks(a.columns, blocks(a.columns, DEEPEST)), LANES) * LANES;
    width = blocks(width / COLUMNS, blocks(width, WIDEST)) * COLUMNS;
    Vector* panels = scratch(DEEPEST * WIDEST / LANES);
    for (long column = left; column < right; column += width) {
      for (long k = 0; k < a.columns; k += depth) {
        Matrix block = b.part(k, depth, column, std::min(width, right - column));
        pack(block, panels);
        float* corner = out + top * b.columns + column;
        const float* offsets = bias && !k ? bias + column : nullptr;
        Matrix rows = a.part(top, height, k, depth);
        with_panels<PAIRED>(rows, panels, block.columns, offsets, corner, b.columns, add || k);
      }
    }
  }
}

// Rounds to the nearest bfloat16, in the upper half of each lane. A NaN could round to 0, so it is only cut.
INLINE Integers rounded(Vector value) {
  Integers bits = (Integers)value;
  return (value == value ? bits + 0x7FFF + (bits >> 16 & 1) : bits | 0x400000) & -0x10000;
}

INLINE Vector paired(Vector first, Vector second) {
  return (Vector)((rounded(first) >> 16 & 0xFFFF) | rounded(second));
}

}  // namespace

void multiply(Matrix a, Matrix b, bool is_paired, const float* bias, float* out, bool add) {
  if (!a.rows || !b.columns) return;  // which could not be cut into tiles
  if (a.rows <= FEW_ROWS && a.column_stride == 1 && b.row_stride == 1) {
    return (is_paired ? with_few_rows<true> : with_few_rows<false>)(a, b, bias, out, add);
  }
  (is_paired ? with_many_rows<true> : with_many_rows<false>)(a, b, bias, out, add);
}

extern "C" void product(const Matrix* a, const Matrix* b, long is_paired, const float* bias, float* out, long add) {
  multiply(*a, *b, is_paired, bias, out, add);
}

extern "C" void pair_columns(const Matrix* matrix, float* out) {
  Matrix x = *matrix;
  long pairs = blocks(x.columns, 2);
  Integers even;
  for (int lane = 0; lane < LANES; lane++) even[lane] = 2 * lane;
  if (x.column_stride == 1) {
#pragma omp parallel for if (x.rows > FEW_ROWS)
    for (long row = 0; row < x.rows; row++) {
      for (long pair = 0, left = x.columns; left > 0; pair += LANES, left -= 2 * LANES) {
        Vector low = load(x.at(row, 2 * pair), left), high = load(x.at(row, 2 * pair + LANES), left - LANES);
        Vector both = paired(__builtin_shuffle(low, high, even), __builtin_shuffle(low, high, even + 1));
        store(out + row * pairs + pair, both, pairs - pair);
      }
    }
    return;
  }
#pragma omp parallel for
  for (long pair = 0; pair < pairs; pair++) {
    for (long row = 0, left = x.rows; left > 0; row += LANES, left -= LANES) {
      Vector second = load(x.at(row, 2 * pair + 1), 2 * pair + 1 < x.columns ? left : 0);
      store(out + pair * x.rows + row, paired(load(x.at(row, 2 * pair), left), second), left);
    }
  }
}
