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
      X strip[kSide];
      for (int i = 0; i < kSide; ++i) strip[i] = narrow<X>(x[done + i]);
      std::memcpy(to.at(done / kSide, r), strip, sizeof strip);
    }
    for (int i = 0; done < depth && i < kSide; ++i)
      to.at(done / kSide, r)[i] = narrow<X>(done + i < depth ? x[done + i] : 0);
  }
}

// Most of the noise from rounding a row to bfloat16 comes from its few large channels, and it would outweigh a step of
// τ. What those channels lose is therefore multiplied apart, in float32, and added back.
struct Remainders {
  static constexpr int kCount = 8;
  int32_t depths[kCount];
  float values[kCount];

  void find(const float* x, int64_t depth) {
    float sizes[kCount] = {};
    *this = {};
    for (int64_t i = 0, least = 0; i < depth; ++i) {
      if (!(std::fabs(x[i]) > sizes[least])) continue;
      sizes[least] = std::fabs(x[i]);
      depths[least] = i;
      values[least] = x[i] - widen(narrow<BFloat16>(x[i]));
      least = std::min_element(sizes, sizes + kCount) - sizes;
    }
  }

  void add(const Matrix<BFloat16>& matrix, int64_t slab, Strips<float> sums) const {
    for (int column = 0; column < 2 * kSide; column += kLanes) {
      Vec sum{};
      for (int i = 0; i < kCount; ++i) {
        const uint32_t depth = depths[i];
        const BFloat16* block = matrix.block(slab, column / kSide, depth / kSide);
        const Words pairs = load<Words>(block + block_index<BFloat16>(depth & (kSide - 2), column % kSide));
        sum = multiply_add(splat(values[i]), (Vec)(pairs << (~depth & 1) * 16 & 0xffff0000u), sum);
      }
      float* at = sums.at(column / kSide, 0) + column % kSide;
      store(at, load(at) + sum);
    }
  }
};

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

  constexpr bool kRounded = std::is_same_v<X, BFloat16>;
  float* const scratch = pool.scratch(args.rows * (depth + sizeof(Remainders) / sizeof(float)));
  X* const packed = reinterpret_cast<X*>(scratch);
  Remainders* const remainders = reinterpret_cast<Remainders*>(scratch + args.rows * depth);
  const auto inputs = [&](int64_t tile) {
    return Strips<X>{packed + tiles.begin(tile) * depth, tiles.size(tile) * kSide};
  };
  pool.run(tiles.parts, [&](int64_t tile, int) {
    pack_inputs(args.x + tiles.begin(tile) * args.depth, tiles.size(tile), args.depth, inputs(tile));
    for (int64_t row = tiles.begin(tile); kRounded && row < tiles.begin(tile + 1); ++row) {
      remainders[row].find(args.x + row * args.depth, args.depth);
    }
  });

  pool.run(passes.parts * matrix.slabs, [&](int64_t task, int) {
    const int64_t pass = task / matrix.slabs, slab = task % matrix.slabs;
    const T* const weights = matrix.block(slab, 0, 0);
    const T* const upcoming = matrix.block((slab + 1) % matrix.slabs, 0, 0);
    const int count = passes.size(pass);
    // Each chunk of each tile fetches its part of the next slab, so that memory is read evenly and in order.
    const int64_t part = count == 1 && streams_best_unaided() ? 0 : ceil_div(2 * kBlock, count);
    for (int i = 0; i < count; ++i) {
      const auto blocks = [=](int64_t chunk, int64_t half) {
        if (half == 0) prefetch(upcoming + (i * matrix.chunks + chunk) * part, part);
        return weights + (half * matrix.chunks + chunk) * kBlock;
      };
      alignas(64) float buffer[2 * kTileRows * kSide];
      const Strips<float> sums{buffer, kTileRows * kSide};
      const int64_t tile = passes.begin(pass) + i;
      const int64_t first_row = tiles.begin(tile), width = args.gated ? kSide : 2 * kSide;
      const int rows = tiles.size(tile);
      for (int r = 0; r < rows; ++r) prefetch(args.out + (first_row + r) * args.columns + slab * width, width + 1);
      multiply<false>(rows, inputs(tile), depth, blocks, sums);
      if constexpr (kRounded) {
        for (int r = 0; r < rows; ++r) remainders[first_row + r].add(matrix, slab, sums.from(0, r));
      }
      write_sums(args, slab, first_row, rows, sums);
    }
  });
}
