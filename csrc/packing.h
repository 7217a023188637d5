// Moves weights into a packed matrix, and embeddings out of one.
#pragma once

#include "kernels.h"

namespace thermo {

// Row i of `weight` [rows, depth] becomes column columns[i].
template <class T>
void pack(Pool& pool, const T* weight, int64_t rows, int64_t depth, const int32_t* columns, const Matrix<T>& matrix) {
  constexpr int kTogether = 4 / sizeof(T);
  pool.run(ceil_div(rows, kSide), [&](int64_t task, int) {
    for (int64_t done = 0; done < depth; done += kSide) {
      const int count = std::min<int64_t>(kSide, depth - done);
      for (int64_t row = task * kSide; row < std::min(rows, (task + 1) * kSide); ++row) {
        const T* from = weight + row * depth + done;
        T* to = &matrix.at(columns[row], done);
        int i = 0;
        for (; i + kTogether <= count; i += kTogether) std::memcpy(to + i * kSide, from + i, 4);
        if (i < count) to[i * kSide] = from[i];
      }
    }
  });
}

// Row i of `out` [rows, depth] becomes column columns[i].
template <class T>
void unpack(Pool& pool, const Matrix<T>& matrix, const int32_t* columns, int64_t rows, int64_t depth, float* out) {
  pool.run(rows, [&](int64_t row, int) {
    for (int64_t i = 0; i < depth; ++i) out[row * depth + i] = widen(matrix.at(columns[row], i));
  });
}

}  // namespace thermo
