// x times a packed matrix, with its bias and, for the MLP, SwiGLU.

// The inputs that one pass over the weights uses should stay in the L2 cache.
constexpr int64_t kInputBytesPerPass = 640 << 10;

THERMO_INLINE Vec swiglu(Vec gate, Vec up) {
  const Vec small = power_of_two((gate > 0.0f ? -gate : gate) * kLog2E);
  return gate * up * (gate > 0.0f ? splat(1) : small) / (1.0f + small);
}

template <class X>
void pack_inputs(const float* x, int rows, int64_t depth, Strips<X> to) {
  for (int r = 0; r < rows; ++r, x += depth) {
    int64_t done = 0;
    for (; done + kSide <= depth; done += kSide) {
      X* strip = to.at(done / kSide, r);
      for (int i = 0; i < kSide; ++i) strip[i] = narrow<X>(x[done + i]);
    }
    for (int i = 0; done < depth && i < kSide; ++i)
      to.at(done / kSide, r)[i] = narrow<X>(done + i < depth ? x[done + i] : 0);
  }
}

inline void write_sums(const LinearArgs& args, int64_t slab, int64_t first_row, int rows, Strips<float> sums) {
  const int width = args.gated ? kSide : 2 * kSide;
  for (int i = 0; i < width && slab * width + i < args.columns; i += kLanes) {
    const int64_t column = slab * width + i;
    const Vec bias = args.bias ? load(args.bias + slab * 2 * kSide + i) : Vec{};
    const Vec up_bias = args.bias && args.gated ? load(args.bias + slab * 2 * kSide + kSide + i) : Vec{};
    for (int r = 0; r < rows; ++r) {
      Vec y = load(sums.at(i / kSide, r) + i % kSide) + bias;
      if (args.gated) y = swiglu(y, load(sums.at(1, r) + i) + up_bias);
      float* out = args.out + (first_row + r) * args.columns + column;
      if (column + kLanes <= args.columns) {
        store(out, y);
      } else {
        for (int lane = 0; lane < args.columns - column; ++lane) out[lane] = y[lane];
      }
    }
  }
}

template <class T>
void linear(Pool& pool, const LinearArgs& args, const Matrix<T>& matrix) {
  using X = InputFor<T>;
  const int64_t depth = matrix.chunks * kSide;
  const Split tiles(args.rows, kTileRows);
  const Split passes(tiles.parts, std::max<int64_t>(3, kInputBytesPerPass / (kTileRows * depth * sizeof(X))));

  X* const packed = reinterpret_cast<X*>(pool.scratch(args.rows * depth));
  const auto inputs = [&](int64_t tile) {
    return Strips<X>{packed + tiles.begin(tile) * depth, tiles.size(tile) * kSide};
  };
  pool.run(tiles.parts, [&](int64_t tile, int) {
    pack_inputs(args.x + tiles.begin(tile) * args.depth, tiles.size(tile), args.depth, inputs(tile));
  });

  pool.run(passes.parts * matrix.slabs, [&](int64_t task, int) {
    const int64_t pass = task / matrix.slabs, slab = task % matrix.slabs;
    const T* const weights = matrix.block(slab, 0);
    const T* const upcoming = matrix.block((slab + 1) % matrix.slabs, 0);
    const int count = passes.size(pass);
    for (int i = 0; i < count; ++i) {
      // Each tile fetches its part of the next slab, so that memory is read evenly while the arithmetic runs.
      constexpr int kLines = 2 * kBlock * sizeof(T) / 64;
      const int first_line = kLines * i / count, last_line = kLines * (i + 1) / count;
      const auto blocks = [=](int64_t chunk) {
        prefetch(upcoming + chunk * 2 * kBlock, first_line, last_line);
        return BlockPair<T>{weights + chunk * 2 * kBlock, weights + (chunk * 2 + 1) * kBlock};
      };
      alignas(64) float sums[2 * kTileRows * kSide];
      const int64_t tile = passes.begin(pass) + i;
      multiply<false>(tiles.size(tile), inputs(tile), depth, blocks, {sums, kTileRows * kSide});
      write_sums(args, slab, tiles.begin(tile), tiles.size(tile), {sums, kTileRows * kSide});
    }
  });
}
