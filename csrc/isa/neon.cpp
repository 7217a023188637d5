// NEON, which every 64-bit Arm CPU has: bfloat16 is widened in registers.
#if defined(__aarch64__)
#include <arm_neon.h>

#include "../kernels.h"

namespace thermo::neon {

using Vec = float __attribute__((vector_size(16)));
constexpr int kTileRows = 5, kTileVectors = 4;
inline Vec multiply_add(Vec a, Vec b, Vec c) { return (Vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
inline Vec load_halves(const Float16* from) { return (Vec)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&from->bits))); }

#include "../ops/all.h"

}  // namespace thermo::neon

const thermo::Kernels thermo::kNeon = thermo::neon::kKernels;
#endif
