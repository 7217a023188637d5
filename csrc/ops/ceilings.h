// Loops that do nothing but multiply, or nothing but read: the ceilings that `thermo-engine bench` measures.

constexpr int kSums = kTileRows * kTileVectors;

template <int N>
THERMO_INLINE void keep_total(const Vec (&sums)[N], float* to) {
  Vec total{};
  THERMO_UNROLL
  for (int i = 0; i < N; ++i) total += sums[i];
  store(to, total);
}

// With the instruction that multiplies weights of type T. Returns the operations done.
template <class T>
double multiply_idly(Pool& pool, int64_t rounds, T) {
  constexpr int kTasksEach = 16;
  float* const totals = pool.scratch(pool.size() * kSide);
  pool.run(kTasksEach * pool.size(), [&](int64_t task, int worker) {
    const Vec factor = splat(1e-12f * task);
    Vec sums[kSums];
    THERMO_UNROLL
    for (int i = 0; i < kSums; ++i) sums[i] = splat(1 + i);
    for (int64_t round = 0; round < rounds; ++round) {
      THERMO_UNROLL
      for (int i = 0; i < kSums; ++i) {
#if defined(THERMO_DOT_PAIRS)
        if constexpr (std::is_same_v<T, BFloat16>) {
          sums[i] = dot_pairs((Words)factor, (Words)factor, sums[i]);
          continue;
        }
#endif
        sums[i] = multiply_add(factor, sums[i], sums[i]);
      }
    }
    keep_total(sums, totals + worker * kSide);
  });
  return 2.0 * kTasksEach * pool.size() * rounds * kSums * sizeof(Vec) / sizeof(InputFor<T>);
}

// Each thread reads several streams at once, which keeps more lines in flight than one does.
inline void add_up(Pool& pool, const float* values, int64_t count) {
  constexpr int kStreams = 4;
  const int64_t length = count / (pool.size() * kStreams * kLanes) * kLanes;
  float* const totals = pool.scratch(pool.size() * kSide);
  pool.run(pool.size(), [&](int64_t task, int worker) {
    Vec sums[kStreams] = {};
    for (int64_t i = 0; i < length; i += kLanes) {
      THERMO_UNROLL
      for (int s = 0; s < kStreams; ++s) sums[s] += load(values + (task * kStreams + s) * length + i);
    }
    keep_total(sums, totals + worker * kSide);
  });
}
