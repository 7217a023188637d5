// The inner loop of every product: a few rows of inputs times a column of pairs of blocks, summed in registers.

// Rows of numbers, cut into chunks of kSide. Within a chunk the rows follow one another.
template <class T>
struct Strips {
  T* data;
  int64_t step;  // From one chunk to the next.

  T* at(int64_t chunk, int64_t row) const { return data + chunk * step + row * kSide; }
  Strips from(int64_t chunk, int64_t row) const { return {at(chunk, row), step}; }
};

// Asks for `count` numbers to be brought near. The address need not be valid.
template <class T>
THERMO_INLINE void prefetch(const T* first, int64_t count) {
  asm(""
      : "+r"(first));  // Or GCC works out each line's offset ahead of the caller's loop, and keeps them on the stack.
  for (int64_t i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(first + i, 0, 2);
}

// One vector of columns at the even or the odd depth of a pair.
template <int kOdd, class T>
THERMO_INLINE Vec load_depth(const T* pair) {
  if constexpr (std::is_same_v<T, float>) {
    return load(pair + kOdd * kSide);
  } else if constexpr (std::is_same_v<T, Float16>) {
    return load_halves(pair + kOdd * kSide);
  } else {
    return (Vec)(kOdd ? load<Words>(pair) & 0xffff0000u : load<Words>(pair) << 16);
  }
}

// Adds one depth to the sums. Whichever side has fewer vectors waits in registers while the other passes through.
template <int kOdd, int R, int V, class T>
THERMO_INLINE void add_depth(Vec (&sums)[R][V], const float* x, const T* const (&columns)[V], int64_t even) {
  Vec inputs[R], weights[V];
  THERMO_UNROLL
  for (int i = 0; i < R * V; ++i) {
    const int r = R < V ? i % R : i / V, v = R < V ? i / R : i % V;
    if (v == 0) inputs[r] = splat(x[r * kSide + even + kOdd]);
    if (r == 0) weights[v] = load_depth<kOdd>(columns[v] + even * kSide);
    sums[r][v] = multiply_add(inputs[r], weights[v], sums[r][v]);
  }
}

// A whole chunk of AVX2's small tile is 5% to 10% faster in attention with no loop. Larger tiles amortise theirs.
constexpr int kPairsUnrolled = kTileRows * kTileVectors == 12 ? kSide / 2 : 1;

template <int R, int V, class T>
THERMO_INLINE void add_depths(Vec (&sums)[R][V], const float* x, const T* const (&columns)[V], int64_t depths) {
  int64_t even = 0;
#pragma GCC unroll kPairsUnrolled
  for (; even + 1 < depths; even += 2) {
#if defined(THERMO_PREFETCH_CHUNKS)
    // A tile's operands outgrow the L1 cache, so the next chunk is fetched a little with each pair of depths.
    __builtin_prefetch(x + R * kSide + even * R);
    if (2 * R > kSide) __builtin_prefetch(x + R * kSide + even * R + R);
    for (int v = 0; v < V; ++v) __builtin_prefetch(columns[v] + kBlock + even * kSide);
#endif
    add_depth<0>(sums, x, columns, even);
    add_depth<1>(sums, x, columns, even);
  }
  if (even < depths) add_depth<0>(sums, x, columns, even);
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

// out (2 chunks of R rows) = x (`depth` numbers of R rows) × blocks(chunk, half), added to what `out` holds if kAdd.
// Nothing past `depth` is multiplied, so a page's unused slots may hold anything.
template <int R, bool kAdd, class X, class Blocks>
void multiply_rows(Strips<X> x, int64_t depth, const Blocks& blocks, Strips<float> out) {
  constexpr int V = std::min(2 * kSide / kLanes, 2 * R <= kTileRows ? 2 * kTileVectors : kTileVectors);
  using T = std::remove_const_t<std::remove_pointer_t<decltype(blocks(0, 0))>>;
  for (size_t first = 0; first < 2 * kSide; first += V * kLanes) {
    const auto half = [=](int v) { return (first + v * kLanes) / kSide; };
    const auto column = [=](int v) { return (V * kLanes < kSide ? first + v * kLanes : v * kLanes) % kSide; };
    Vec sums[R][V];
    THERMO_UNROLL
    for (int i = 0; i < R * V; ++i) {
      sums[i / V][i % V] = kAdd ? load(out.at(half(i % V), i / V) + column(i % V)) : Vec{};
    }
    for (int64_t chunk = 0; chunk * kSide < depth; ++chunk) {
      const T* columns[V];
      THERMO_UNROLL
      for (int v = 0; v < V; ++v) {
        constexpr int kPerBlock = kSide / kLanes;
        columns[v] = v % kPerBlock ? columns[v - 1] + block_index<T>(0, kLanes)
                                   : blocks(chunk, half(v)) + block_index<T>(0, column(v));
      }
      add_depths(sums, x.at(chunk, 0), columns, kAdd ? std::min<int64_t>(kSide, depth - chunk * kSide) : kSide);
    }
    THERMO_UNROLL
    for (int i = 0; i < R * V; ++i) store(out.at(half(i % V), i / V) + column(i % V), sums[i / V][i % V]);
  }
}

// The same for 1 to kTileRows rows, known only at run time. Without kAdd, `depth` is padded to whole chunks.
template <bool kAdd, int R = kTileRows, class X, class Blocks>
THERMO_INLINE void multiply(int rows, Strips<X> x, int64_t depth, const Blocks& blocks, Strips<float> out) {
  if (rows == R) return multiply_rows<R, kAdd>(x, depth, blocks, out);
  if constexpr (R > 1) multiply<kAdd, R - 1>(rows, x, depth, blocks, out);
}

// `total` things in nearly equal parts of at most `limit`.
struct Split {
  int64_t total, parts;

  Split(int64_t total, int64_t limit) : total(total), parts(ceil_div(total, limit)) {}
  int64_t begin(int64_t part) const { return total * part / parts; }
  int size(int64_t part) const { return static_cast<int>(begin(part + 1) - begin(part)); }
};
