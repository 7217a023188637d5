// AVX-512 BF16: matmuls round their inputs to bfloat16 and use the CPU's dot product of pairs.
#if defined(__x86_64__)
#include <immintrin.h>

#include "../kernels.h"
#include "target.h"

#if defined(THERMO_EMULATE_BF16)
THERMO_BEGIN_TARGET("avx2,fma,f16c")
#else
THERMO_BEGIN_TARGET("avx512f,avx512bw,avx512bf16,fma")
#endif
namespace thermo::avx512_bf16 {

using Vec = float __attribute__((vector_size(64)));
using Pairs = uint32_t __attribute__((vector_size(64)));
constexpr int kTileRows = 12, kTileVectors = 2;
#define THERMO_DOT_PAIRS

#if defined(THERMO_EMULATE_BF16)
// For tests on any CPU with AVX2, since no emulator at hand has these instructions. The compiler splits each vector.
__attribute__((noinline)) Vec multiply_add(Vec a, Vec b, Vec c) {
  for (int i = 0; i < 16; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}
__attribute__((noinline)) Vec load_halves(const Float16* from) {
  Vec v;
  for (int i = 0; i < 16; ++i) v[i] = _cvtsh_ss(from[i].bits);
  return v;
}
__attribute__((noinline)) Vec dot_pairs(Pairs a, Pairs b, Vec c) {
  return multiply_add((Vec)(a << 16), (Vec)(b << 16), multiply_add((Vec)(a >> 16 << 16), (Vec)(b >> 16 << 16), c));
}
#else
inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec load_halves(const Float16* from) {
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256((const __m256i*)from));
}
inline Vec dot_pairs(Pairs a, Pairs b, Vec c) { return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b); }
#endif

#include "../ops/all.h"

}  // namespace thermo::avx512_bf16
THERMO_END_TARGET

const thermo::Kernels thermo::kAvx512Bf16 = thermo::avx512_bf16::kKernels;
#endif
