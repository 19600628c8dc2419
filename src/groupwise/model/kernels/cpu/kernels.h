// What the kernels' files take from each other. Python calls the functions that are `extern "C"`.
#pragma once

#include "vectors.h"

// One of its strides is 1.
struct Matrix {
  const float* data;
  long rows, columns, row_stride, column_stride;

  const float* at(long row, long column) const { return data + row * row_stride + column * column_stride; }

  Matrix part(long row, long height, long column, long width) const {
    return {at(row, column), std::min(height, rows - row), std::min(width, columns - column), row_stride,
            column_stride};
  }
};

// Writes or adds a @ b + bias to `out`, which is contiguous. With `is_paired`, a and b^T come from `pair_columns`.
void multiply(Matrix a, Matrix b, bool is_paired, const float* bias, float* out, bool add);

// Rounds a matrix to bfloat16, with two neighbouring columns in the bits of each float. `out` is laid out as it is.
extern "C" void pair_columns(const Matrix* matrix, float* out);

// One layer's attention. Queries and outputs are (tokens, heads, dim), and keys and values (places, key heads, dim).
struct Attention {
  long heads, key_heads, dim, window;  // without a window, 0
  double scale;
};

// Where a step's tokens lie in their sequences and in the paged KV cache.
struct Pages {
  const long *tables, *sequences, *positions, *places;
  long tokens, table_width, page_size;
};

extern "C" void paged_attention(const Attention* layer, const Pages* pages, const float* queries, const float* keys,
                                const float* values, float* out);
