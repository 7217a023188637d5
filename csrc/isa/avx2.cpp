// AVX2 with FMA: bfloat16 is widened in registers.
#if defined(__x86_64__)
#include <immintrin.h>

#include "../kernels.h"
#include "target.h"

THERMO_BEGIN_TARGET("avx2,fma")
namespace thermo::avx2 {

using Vec = float __attribute__((vector_size(32)));
constexpr int kTileRows = 6, kTileVectors = 2;
inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

#include "../ops/all.h"

}  // namespace thermo::avx2
THERMO_END_TARGET

const thermo::Kernels thermo::kAvx2 = thermo::avx2::kKernels;
#endif
