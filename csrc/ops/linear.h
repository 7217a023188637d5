// x times a packed matrix, with its bias and, for the MLP, SwiGLU; and how weights get into such a matrix.

// Floats are not scaled, so their groups are free to be half as deep, and take as much of the L1 cache as integers'.
template <class T>
constexpr int kChunksAtOnce = kScaled<T> ? kGroupChunks : kGroupChunks / 2;
// The sums of one pass over the weights stay in the L1 cache, beside one group of one slab.
constexpr int kTilesPerPass = 128 / kTileRows;

// Up to kGroup numbers, as the whole strips of T that a tile reads. Returns their scale.
template <class T>
THERMO_INLINE float convert_group(const float* x, int64_t count, T* to, int64_t step) {
  const int64_t chunks = ceil_div(count, kSide);
  float padded[kGroup];
  if (count % kSide) {
    std::fill(std::copy_n(x, count, padded), padded + chunks * kSide, 0.0f);
    x = padded;
  }
  if constexpr (kScaled<T>) return quantise(x, chunks, kMaxInt16, to, step);
  for (int64_t chunk = 0; chunk < chunks; ++chunk) std::memcpy(to + chunk * step, x + chunk * kSide, kSide * sizeof(T));
  return 1;
}

template <class T>
void pack(Pool& pool, const PackArgs& args, const Matrix<T>& matrix) {
  constexpr int kTogether = 4 / sizeof(T);  // The depths that lie side by side.
  pool.run(ceil_div(args.rows, kSlab), [&](int64_t task, int) {
    for (int64_t done = 0; done < args.depth; done += kGroup) {
      const int64_t count = std::min<int64_t>(kGroup, args.depth - done);
      for (int64_t row = task * kSlab; row < std::min(args.rows, (task + 1) * kSlab); ++row) {
        const int64_t first = row * args.depth + done, column = args.columns[row];
        alignas(64) float widened[kGroup];
        alignas(64) T converted[kGroup];
        for (int64_t i = 0; !args.floats && i < count; ++i) {
          const uint32_t bits = uint32_t{args.halves[first + i].bits} << 16;
          widened[i] = load<float>(&bits);
        }
        const float scale = convert_group(args.floats ? args.floats + first : widened, count, converted, kSide);
        if constexpr (kScaled<T>) matrix.scale(column, done / kGroup) = scale;
        T* to = &matrix.at(column, done);
        for (int64_t strip = 0; strip < count; strip += kSide, to += kBlock) {
          THERMO_UNROLL
          for (int i = 0; i < kSide; i += kTogether) std::memcpy(to + i * kSide, converted + strip + i, 4);
        }
      }
    }
  });
}

inline void write_sums(const LinearArgs& args, int64_t slab, int64_t first_row, int rows, const float* sums) {
  const int width = args.gated ? kSide : kSlab;
  for (int i = 0; i < width && slab * width + i < args.columns; i += kLanes) {
    const int64_t column = slab * width + i;
    const Vec bias = args.bias ? load(args.bias + slab * kSlab + i) : Vec{};
    const Vec up_bias = args.bias && args.gated ? load(args.bias + slab * kSlab + kSide + i) : Vec{};
    for (int r = 0; r < rows; ++r) {
      Vec y = load(sums + r * kSide + i / kSide * rows * kSide + i % kSide) + bias;
      if (args.gated) y = times_sigmoid(y * (load(sums + (rows + r) * kSide + i) + up_bias), y);
      store_up_to(args.out + (first_row + r) * args.columns + column, y, args.columns - column);
    }
  }
}

// Whether a loop that only waits for memory is faster with no prefetch instructions. On a Zen 3 it is, by a tenth.
inline bool streams_best_unaided() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// One group of one slab is multiplied by all the rows of a pass before the next, so the weights stream through once, in
// the order in which they lie. The inputs are first laid out in the order in which that reads them.
template <class T>
void linear(Pool& pool, const LinearArgs& args, const Matrix<T>& matrix) {
  constexpr int kChunks = kChunksAtOnce<T>, kDepth = kChunks * kSide;
  const Split tiles(args.rows, kTileRows), passes(tiles.parts, kTilesPerPass);
  const int64_t groups = ceil_div(matrix.chunks, kChunks), room = args.rows * matrix.chunks * kSide;
  float* const scratch = pool.scratch(room + groups * args.rows);
  float* const input_scales = scratch + room;  // [groups, rows]
  const auto chunks_of = [&](int64_t group) { return std::min<int64_t>(kChunks, matrix.chunks - group * kChunks); };
  const auto inputs = [&](int64_t group, int64_t first_row, int rows) {
    T* const first = reinterpret_cast<T*>(scratch) + group * kDepth * args.rows;
    return Strips<T>{first + first_row * chunks_of(group) * kSide, rows * kSide};
  };

  pool.run(tiles.parts, [&](int64_t tile, int) {
    const int64_t first_row = tiles.begin(tile), rows = tiles.size(tile);
    for (int64_t row = first_row; row < first_row + rows; ++row) {
      for (int64_t group = 0; group < groups; ++group) {
        const Strips<T> to = inputs(group, first_row, rows);
        const int64_t count = std::min<int64_t>(kDepth, args.depth - group * kDepth);
        input_scales[group * args.rows + row] =
            convert_group(args.x + row * args.depth + group * kDepth, count, to.at(0, row - first_row), to.step);
      }
    }
  });

  const bool is_unaided = args.rows <= 2 && streams_best_unaided();
  const int64_t half_size = matrix.slabs * matrix.chunks * kBlock;
  pool.run(passes.parts * matrix.slabs, [&](int64_t task, int) {
    const int64_t pass = task / matrix.slabs, slab = task % matrix.slabs;
    const int count = passes.size(pass);
    int64_t bounds[kTilesPerPass + 1];  // The first row of each tile.
    for (int i = 0; i <= count; ++i) bounds[i] = tiles.begin(passes.begin(pass) + i);
    alignas(64) float all_sums[kTilesPerPass * kTileRows * kSlab];  // By tile, half and row.
    std::fill_n(all_sums, (bounds[count] - bounds[0]) * kSlab, 0.0f);
    // Each chunk of each tile fetches its part of what follows the group, so that memory is read evenly and in order.
    // A single tile mostly waits for memory, and is a tenth faster if it fetches only a few chunks ahead.
    const int64_t part = is_unaided ? 0 : ceil_div(kBlock, count), ahead = count == 1 ? 4 : kChunks;
    const int64_t width = args.gated ? kSide : kSlab;

    for (int64_t group = 0; group < groups; ++group) {
      const int64_t chunks = chunks_of(group);
      const T* const weights = matrix.block(slab, group * kChunks, 0);
      for (int i = 0; i < count; ++i) {
        const int64_t first_row = bounds[i];
        const int rows = bounds[i + 1] - first_row;
        const T* const upcoming = weights + ahead * kBlock + i * chunks * part;
        const auto blocks = [=](int64_t chunk, int64_t half) {
          prefetch(upcoming + half * half_size + chunk * part, part);
          return weights + half * half_size + chunk * kBlock;
        };
        const Strips<float> sums{all_sums + (first_row - bounds[0]) * kSlab, rows * kSide};
        const bool last = group + 1 == groups;
        for (int r = 0; last && r < rows; ++r)
          prefetch(args.out + (first_row + r) * args.columns + slab * width, width);
        if constexpr (kScaled<T>) {
          const float *of_rows = input_scales + group * args.rows + first_row,
                      *of_columns = &matrix.scale(slab * kSlab, group);
          if (i == 0) prefetch(of_columns + 2 * kSlab, kSlab);
          multiply_integers(rows, inputs(group, first_row, rows), chunks, blocks, [=](int r, int column, Vec product) {
            float* const at = sums.at(column / kSide, r) + column % kSide;
            store(at, multiply_add(product * load(of_columns + column), splat(of_rows[r]), load(at)));
          });
        } else {
          multiply_floats<true>(rows, inputs(group, first_row, rows), chunks * kSide, blocks, sums);
        }
        if (last) write_sums(args, slab, first_row, rows, sums.data);
      }
    }
  });
}
