// Arithmetic on the instruction set's Vec, in the vector extensions that GCC and Clang share.

#define THERMO_INLINE inline __attribute__((always_inline))
#define THERMO_UNROLL _Pragma("GCC unroll 32")

constexpr int kLanes = sizeof(Vec) / sizeof(float);
using Words = uint32_t __attribute__((vector_size(sizeof(Vec))));

template <class V = Vec>
THERMO_INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

THERMO_INLINE void store(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }

THERMO_INLINE Vec splat(float x) { return x - Vec{}; }

THERMO_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

THERMO_INLINE Vec lane_numbers() {
  static constexpr float kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kNumbers);
}

template <int N>
struct Lanes {
  typedef float type __attribute__((vector_size(N * sizeof(float))));
};

// Combines a vector's two halves until one number is left.
template <bool kLargest, class V>
THERMO_INLINE float fold(V v) {
  if constexpr (sizeof(V) == 2 * sizeof(float)) {
    return kLargest ? (v[0] > v[1] ? v[0] : v[1]) : v[0] + v[1];
  } else {
    typename Lanes<sizeof(V) / sizeof(float) / 2>::type halves[2];
    std::memcpy(halves, &v, sizeof v);
    return fold<kLargest>(kLargest ? (halves[0] > halves[1] ? halves[0] : halves[1]) : halves[0] + halves[1]);
  }
}

THERMO_INLINE float sum_of(Vec v) { return fold<false>(v); }
THERMO_INLINE float largest_of(Vec v) { return fold<true>(v); }

// 2^x for x ≤ 0, to about 2e-7. It is exactly 1 at 0, and exactly 0 below -80, where products would turn subnormal
// and slow. NaN stays NaN.
THERMO_INLINE Vec power_of_two(Vec x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // Adding it leaves round(x) + 127, the exponent field, in the low bits.
  constexpr float kTaylor[] = {1.5403530e-4f, 1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1};
  const Vec rounded = x + kRounder, fraction = x - (rounded - kRounder);
  Vec series = splat(kTaylor[0]);
  THERMO_UNROLL
  for (int i = 1; i < 7; ++i) series = multiply_add(series, fraction, splat(kTaylor[i]));
  return x < -80.0f ? Vec{} : series * (Vec)((Words)rounded << 23);
}
