// AVX-512F: bfloat16 is widened in registers.
#if defined(__x86_64__)
#include <immintrin.h>

#include "../kernels.h"
#include "target.h"

THERMO_BEGIN_TARGET("avx512f,fma")
namespace thermo::avx512 {

using Vec = float __attribute__((vector_size(64)));
constexpr int kTileRows = 14, kTileVectors = 2;
#define THERMO_PREFETCH_CHUNKS
// A tile needs all 32 registers. Given the intrinsic, GCC moves sums from one to another.
inline Vec multiply_add(Vec a, Vec b, Vec c) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}
inline Vec load_halves(const Float16* from) {
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256((const __m256i*)from));
}

#include "../ops/all.h"

}  // namespace thermo::avx512
THERMO_END_TARGET

const thermo::Kernels thermo::kAvx512 = thermo::avx512::kKernels;
#endif
