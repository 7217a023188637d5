// The two 16-bit formats. Weights are bfloat16, as checkpoints store them. Keys and values are float16, whose three
// more bits of precision cut their rounding noise sixtyfold.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace thermo {

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <class To, class From>
inline To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline float widen(float x) { return x; }
inline float widen(BFloat16 x) { return same_bits<float>(uint32_t{x.bits} << 16); }

// Rounds to the nearest value, and to the even one on a tie. It has no branches, so that loops over it vectorise.
template <class T>
inline T narrow(float x) {
  const uint32_t bits = same_bits<uint32_t>(x), size = bits & 0x7fffffff;
  const bool nan = size > 0x7f800000;
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {static_cast<uint16_t>(nan ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
  } else if constexpr (std::is_same_v<T, Float16>) {
    const uint32_t normal = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    // Floats next to 0.5 are as far apart as subnormal float16s, so adding it does their rounding.
    const uint32_t subnormal = same_bits<uint32_t>(same_bits<float>(size) + 0.5f) - same_bits<uint32_t>(0.5f);
    const uint32_t tiny = -static_cast<uint32_t>(size < (127 - 14) << 23);
    const uint32_t rounded = (subnormal & tiny) | (normal & ~tiny);
    return {static_cast<uint16_t>((bits >> 16 & 0x8000) | (rounded < 0x7c00 ? rounded : 0x7c00) | nan << 9)};
  } else {
    return x;
  }
}

}  // namespace thermo
