// The inner loop of every product: a few rows of inputs times a column of pairs of blocks, summed in registers.

// Rows of numbers, cut into chunks of kSide. Within a chunk the rows follow one another.
template <class T>
struct Strips {
  T* data;
  int64_t step;  // From one chunk to the next.

  T* at(int64_t chunk, int64_t row) const { return data + chunk * step + row * kSide; }
  Strips from(int64_t chunk, int64_t row) const { return {at(chunk, row), step}; }
};

template <class T>
struct BlockPair {
  const T *left, *right;
};

// Adds one depth of V vectors of columns to the sums.
template <int R, int V, class T>
THERMO_INLINE void add_depth(Vec (&sums)[R][V], const float* x, const T* const (&columns)[V], int depth) {
  Vec w[V];
  THERMO_UNROLL
  for (int v = 0; v < V; ++v) {
    if constexpr (std::is_same_v<T, float>) {
      w[v] = load(columns[v] + depth * kSide);
    } else if constexpr (std::is_same_v<T, Float16>) {
      w[v] = load_halves(columns[v] + depth * kSide);
    } else {
      const Words pairs = load<Words>(columns[v] + depth / 2 * 2 * kSide);
      w[v] = (Vec)(depth % 2 ? pairs & 0xffff0000u : pairs << 16);
    }
  }
  THERMO_UNROLL
  for (int r = 0; r < R; ++r) {
    const Vec input = splat(x[r * kSide + depth]);
    THERMO_UNROLL
    for (int v = 0; v < V; ++v) sums[r][v] = multiply_add(input, w[v], sums[r][v]);
  }
}

template <int R, int V, class T>
THERMO_INLINE void add_depths(Vec (&sums)[R][V], const float* x, const T* const (&columns)[V], int depths) {
  for (int pair = 0; pair < depths / 2; ++pair) {
    add_depth(sums, x, columns, 2 * pair);
    add_depth(sums, x, columns, 2 * pair + 1);
  }
  if (depths % 2) add_depth(sums, x, columns, depths & (kSide - 2));
}

#if defined(THERMO_DOT_PAIRS)
template <class T>
using InputFor = T;

// Only matmuls come here, and they pad their depth to whole chunks.
template <int R, int V>
THERMO_INLINE void add_depths(Vec (&sums)[R][V], const BFloat16* x, const BFloat16* const (&columns)[V], int depths) {
  for (int depth = 0; depth < depths; depth += 2) {
    THERMO_UNROLL
    for (int r = 0; r < R; ++r) {
      const Words input = Words{} + load<uint32_t>(x + r * kSide + depth);
      THERMO_UNROLL
      for (int v = 0; v < V; ++v) sums[r][v] = dot_pairs(input, load<Words>(columns[v] + depth * kSide), sums[r][v]);
    }
  }
}
#else
template <class T>
using InputFor = float;
#endif

// out (2 chunks of R rows) = x (`depth` numbers of R rows) × blocks(chunk), added to what `out` holds if kAdd.
// Nothing past `depth` is multiplied, so a page's unused slots may hold anything.
template <int R, bool kAdd, class X, class Blocks>
void multiply_rows(Strips<X> x, int64_t depth, const Blocks& blocks, Strips<float> out) {
  constexpr int V = std::min(2 * kSide / kLanes, 2 * R <= kTileRows ? 2 * kTileVectors : kTileVectors);
  using T = std::remove_pointer_t<decltype(blocks(0).left)>;
  for (int first = 0; first < 2 * kSide; first += V * kLanes) {
    Vec sums[R][V];
    THERMO_UNROLL
    for (int v = 0; v < V; ++v) {
      const int column = first + v * kLanes;
      THERMO_UNROLL
      for (int r = 0; r < R; ++r) sums[r][v] = kAdd ? load(out.at(column / kSide, r) + column % kSide) : Vec{};
    }
    for (int64_t chunk = 0; chunk * kSide < depth; ++chunk) {
      const auto pair = blocks(chunk);
      T* columns[V];
      THERMO_UNROLL
      for (int v = 0; v < V; ++v) {
        const int column = first + v * kLanes;
        columns[v] = (column < kSide ? pair.left : pair.right) + block_index<T>(0, column % kSide);
      }
      add_depths(sums, x.at(chunk, 0), columns, kAdd ? std::min<int64_t>(kSide, depth - chunk * kSide) : kSide);
    }
    THERMO_UNROLL
    for (int v = 0; v < V; ++v) {
      const int column = first + v * kLanes;
      THERMO_UNROLL
      for (int r = 0; r < R; ++r) store(out.at(column / kSide, r) + column % kSide, sums[r][v]);
    }
  }
}

// The same for 1 to kTileRows rows, known only at run time. Without kAdd, `depth` is padded to whole chunks.
template <bool kAdd, int R = kTileRows, class X, class Blocks>
THERMO_INLINE void multiply(int rows, Strips<X> x, int64_t depth, const Blocks& blocks, Strips<float> out) {
  if (rows == R) return multiply_rows<R, kAdd>(x, depth, blocks, out);
  if constexpr (R > 1) multiply<kAdd, R - 1>(rows, x, depth, blocks, out);
}

// Asks for cache lines [begin, end) from `base` to be brought near. The address need not be valid.
THERMO_INLINE void prefetch(const void* base, int begin, int end) {
  for (int line = begin; line < end; ++line) __builtin_prefetch(static_cast<const char*>(base) + line * 64, 0, 2);
}

// `total` things in nearly equal parts of at most `most`.
struct Split {
  int64_t total, parts;

  Split(int64_t total, int64_t most) : total(total), parts(ceil_div(total, most)) {}
  int64_t begin(int64_t part) const { return total * part / parts; }
  int size(int64_t part) const { return static_cast<int>(begin(part + 1) - begin(part)); }
};
