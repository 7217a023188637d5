// Any little-endian CPU: the compiler maps these vectors to whatever its baseline has.
#include "../kernels.h"

namespace thermo::portable {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a pair of bfloat16 is read as one 32-bit word");

using Vec = float __attribute__((vector_size(16)));
constexpr int kTileRows = 4, kTileVectors = 2;
inline Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }

inline Vec load_halves(const Float16* from) {
  using Words = uint32_t __attribute__((vector_size(sizeof(Vec))));
  const Words bits{from[0].bits, from[1].bits, from[2].bits, from[3].bits}, size = bits & 0x7fff;
  const Words scaled = (Words)((Vec)(size << 13) * 0x1p112f);  // The exponent's bias goes from 15 to 127.
  return (Vec)(scaled | (bits ^ size) << 16 | ((Words)(size >= 0x7c00) & 0x7f800000));
}

#include "../ops/all.h"

}  // namespace thermo::portable

const thermo::Kernels thermo::kPortable = thermo::portable::kKernels;
