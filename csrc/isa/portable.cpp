// Any little-endian CPU: the compiler maps these vectors to whatever its baseline has.
#include "../kernels.h"

namespace thermo::portable {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a pair of bfloat16 is read as one 32-bit word");

using Vec = float __attribute__((vector_size(16)));
constexpr int kTileRows = 4, kTileVectors = 2;
inline Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }

#include "../ops/all.h"

}  // namespace thermo::portable

const thermo::Kernels thermo::kPortable = thermo::portable::kKernels;
