#include "vectors.h"

void to_columns(const float* const* rows, long count, long width, Vector* columns, long stride) {
  for (long first = 0; first < count; first += LANES) {
    for (long column = 0; column < width; column += LANES) {
      Vector square[LANES], *to = columns + column * stride + first / LANES;
      if (first + LANES <= count && column + LANES <= width) {
        UNROLLED for (long i = 0; i < LANES; i++) square[i] = load(rows[first + i] + column);
        transpose(square);
        UNROLLED for (long i = 0; i < LANES; i++) to[i * stride] = square[i];
        continue;
      }
      for (long i = 0; i < LANES; i++)
        square[i] = first + i < count ? load(rows[first + i] + column, width - column) : Vector{};
      transpose(square);
      for (long i = 0; i < std::min(LANES, width - column); i++) to[i * stride] = square[i];
    }
  }
}

void to_rows(const Vector* columns, long stride, float* const* rows, long count, long width, bool add) {
  for (long first = 0; first < count; first += LANES) {
    for (long column = 0; column < width; column += LANES) {
      Vector square[LANES];
      long left = width - column;
      UNROLLED for (long i = 0; i < LANES; i++) square[i] =
          columns[(column + std::min(i, left - 1)) * stride + first / LANES];
      transpose(square);
      for (long i = 0; i < std::min(LANES, count - first); i++) {
        float* to = rows[first + i] + column;
        store(to, add ? square[i] + load(to, left) : square[i], left);
      }
    }
  }
}

Vector* scratch(long count) {
  struct Aligned {
    Vector value;
  };
  thread_local std::vector<Aligned> room;
  if (long(room.size()) < count) room.resize(count);
  return &room.data()->value;
}
