// x times a packed matrix, with its bias and, for the MLP, SwiGLU.

// The inputs that one pass over the weights uses should stay in the L2 cache.
constexpr int64_t kInputBytesPerPass = 640 << 10;

// What a product asks to have fetched while it multiplies a slab.
enum class Prefetch { kNothing, kSameSlab, kNextSlab };
constexpr int kBlocksAhead = 4;

// With two rows, a product only waits for the weights. With a few more, as a trace with drafts has, the arithmetic
// must overlap the reading. On a Zen 3, fetching just ahead saves a sixth at 4 rows; on a Zen 4, fetching the next slab
// saves a fifth at 8.
inline Prefetch choose_prefetch(int64_t rows) {
  if (!streams_best_unaided()) return Prefetch::kNextSlab;
  if (rows <= 2) return Prefetch::kNothing;
  return kLanes == 8 && rows <= 2 * kTileRows ? Prefetch::kSameSlab : Prefetch::kNextSlab;
}

THERMO_INLINE Vec swiglu(Vec gate, Vec up) {
  const Vec small = power_of_two((gate > 0.0f ? -gate : gate) * kLog2E);
  return gate * up * (gate > 0.0f ? splat(1) : small) / (1.0f + small);
}

// `narrow` for a whole strip. Left to itself, the compiler does this one number at a time.
template <class X>
THERMO_INLINE void narrow_strip(const float* x, X* to) {
  if constexpr (std::is_same_v<X, float>) {
    std::memcpy(to, x, kSide * sizeof(float));
  } else {
    using Halves = uint16_t __attribute__((vector_size(sizeof(Vec) / 2)));
    for (int i = 0; i < kSide; i += kLanes) {
      const Words bits = load<Words>(x + i), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
      const Halves halves = __builtin_convertvector(load(x + i) == load(x + i) ? rounded : Words{} + 0x7fc0, Halves);
      std::memcpy(to + i, &halves, sizeof halves);
    }
  }
}

template <class X>
void pack_inputs(const float* x, int rows, int64_t depth, Strips<X> to) {
  for (int r = 0; r < rows; ++r, x += depth) {
    int64_t done = 0;
    for (; done + kSide <= depth; done += kSide) narrow_strip(x + done, to.at(done / kSide, r));
    for (int i = 0; done < depth && i < kSide; ++i)
      to.at(done / kSide, r)[i] = narrow<X>(done + i < depth ? x[done + i] : 0);
  }
}

// Most of the noise from rounding a row to bfloat16 comes from its few large channels, and it would outweigh a step of
// τ. What those channels lose is therefore multiplied apart, in float32, and added back.
struct Remainders {
  static constexpr int kCount = 8;
  int32_t offsets[kCount], shifts[kCount];  // Where in half a slab the channel's pair lies, and which of the two it is.
  float values[kCount];

  void find(const float* x, int64_t depth) {
    float sizes[kCount] = {};
    int64_t depths[kCount] = {};
    int least = 0;
    for (int64_t first = 0; first < depth; first += kLanes) {
      if (first + kLanes <= depth && largest_of(larger(load(x + first), -load(x + first))) <= sizes[least]) continue;
      for (int64_t i = first; i < std::min<int64_t>(first + kLanes, depth); ++i) {
        if (!(std::fabs(x[i]) > sizes[least])) continue;
        sizes[least] = std::fabs(x[i]), depths[least] = i;
        least = std::min_element(sizes, sizes + kCount) - sizes;
      }
    }
    for (int i = 0; i < kCount; ++i) {
      offsets[i] = depths[i] / kSide * kBlock + block_index<BFloat16>(depths[i] & (kSide - 2), 0);
      shifts[i] = (~depths[i] & 1) * 16;
      values[i] = sizes[i] > 0 ? x[depths[i]] - widen(narrow<BFloat16>(x[depths[i]])) : 0;
    }
  }

  THERMO_INLINE void add(const Matrix<BFloat16>& matrix, int64_t slab, Strips<float> sums) const {
    constexpr int kVectors = 2 * kSide / kLanes;
    Vec totals[kVectors] = {};
    THERMO_UNROLL
    for (int i = 0; i < kCount * kVectors; ++i) {
      const int channel = i / kVectors, column = i % kVectors * kLanes;
      const BFloat16* pairs = matrix.block(slab, column / kSide, 0) + offsets[channel] + column % kSide * 2;
      const Vec weights = (Vec)(load<Words>(pairs) << shifts[channel] & 0xffff0000u);
      totals[i % kVectors] = multiply_add(splat(values[channel]), weights, totals[i % kVectors]);
    }
    THERMO_UNROLL
    for (int column = 0; column < 2 * kSide; column += kLanes) {
      float* at = sums.at(column / kSide, 0) + column % kSide;
      store(at, load(at) + totals[column / kLanes]);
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

  const Prefetch plan = choose_prefetch(args.rows);
  pool.run(passes.parts * matrix.slabs, [&](int64_t task, int) {
    const int64_t pass = task / matrix.slabs, slab = task % matrix.slabs;
    const T* const weights = matrix.block(slab, 0, 0);
    const T* const upcoming = matrix.block((slab + 1) % matrix.slabs, 0, 0);
    const int count = passes.size(pass);
    // Each chunk of each tile fetches its part of the next slab, so that memory is read evenly and in order.
    const int64_t part = plan == Prefetch::kNextSlab ? ceil_div(2 * kBlock, count) : 0;
    for (int i = 0; i < count; ++i) {
      const bool fetch_ahead = kLanes == 8 && plan == Prefetch::kSameSlab && i == 0;
      const auto blocks = [=](int64_t chunk, int64_t half) {
        const T* const block = weights + (half * matrix.chunks + chunk) * kBlock;
        if (fetch_ahead) prefetch(block + kBlocksAhead * kBlock, kBlock);
        if (half == 0) prefetch(upcoming + (i * matrix.chunks + chunk) * part, part);
        return block;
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
