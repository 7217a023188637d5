// AVX2 with FMA and F16C, which come with it: bfloat16 is widened in registers.
#if defined(__x86_64__)
#include <immintrin.h>

#include "../kernels.h"
#include "target.h"

THERMO_BEGIN_TARGET("avx2,fma,f16c")
namespace thermo::avx2 {

using Vec = float __attribute__((vector_size(32)));
constexpr int kTileRows = 6, kTileVectors = 2;
// A tile needs all 16 registers. Given the intrinsic, GCC moves sums from one to another and spills some.
inline Vec multiply_add(Vec a, Vec b, Vec c) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
  return c;
}
inline Vec load_halves(const Float16* from) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from)); }

#include "../ops/all.h"

}  // namespace thermo::avx2
THERMO_END_TARGET

const thermo::Kernels thermo::kAvx2 = thermo::avx2::kKernels;
#endif
