// What the kernels take, and the table of them that each instruction set fills in.
#pragma once

// Every standard header is read here, before any instruction set is switched on, so that no library function is
// compiled with instructions that the CPU may lack.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <limits>
#include <numeric>
#include <tuple>
#include <type_traits>
#include <vector>

#include "numbers.h"
#include "threads.h"

namespace thermo {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLog2E = 1.4426950408889634f;

// Whether a loop that only waits for memory is faster with no prefetch instructions. On a Zen 3 it is, by a fifth.
inline bool streams_best_unaided() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// Weights, keys and values are all stored as blocks of kSide × kSide, so that one inner loop multiplies by any of them.
// A block's depth is the dimension that is summed over. In bfloat16 two depths share a 32-bit word.
constexpr int kSide = 16, kBlock = kSide * kSide;

template <class T>
constexpr int block_index(int depth, int column) {
  return std::is_same_v<const T, const BFloat16> ? depth / 2 * 2 * kSide + column * 2 + depth % 2
                                                 : depth * kSide + column;
}

// Blocks as [slabs, 2, chunks]: a slab is 2 × kSide output columns, and a chunk is kSide inputs. Padding is zero.
template <class T>
struct Matrix {
  T* data;
  int64_t slabs, chunks;

  T* block(int64_t slab, int half, int64_t chunk) const { return data + ((2 * slab + half) * chunks + chunk) * kBlock; }
  T& at(int64_t column, int64_t depth) const {
    return block(column / (2 * kSide), column / kSide % 2,
                 depth / kSide)[block_index<T>(depth % kSide, column % kSide)];
  }
};

// One layer's blocks as [pages, KV heads, 2, chunks]: a page is kSide tokens, and a chunk is kSide of a head's size.
// A key is a column of its blocks, and a value is a depth of its blocks. `chunks` is even.
template <class T>
struct Cache {
  T* data;
  int64_t pages, kv_heads, chunks;

  T* keys(int64_t page, int64_t head) const { return data + (page * kv_heads + head) * 2 * chunks * kBlock; }
  T* values(int64_t page, int64_t head) const { return keys(page, head) + chunks * kBlock; }
};

// Where each row of a step stands. kernels/step.py says what rows, slots and draws are.
struct Rows {
  int64_t count, width;
  const int32_t *positions, *slots;  // [count]
  const int32_t* tables;             // [slots, width]

  const int32_t* table(int64_t row) const { return tables + slots[row] * width; }
  int64_t page(int64_t row) const { return table(row)[positions[row] / kSide]; }
};

struct LinearArgs {
  int64_t rows, depth, columns;
  const float* x;     // [rows, depth]
  const float* bias;  // [slabs × 2 × kSide], or null
  bool gated;         // Each slab is kSide gate columns and then kSide up columns; the result is their SwiGLU.
  float* out;         // [rows, columns]
};

struct NormArgs {
  int64_t rows, width;
  float* residual;      // [rows, width]
  const float* update;  // [rows, width], or null
  const float* weight;  // [width]
  float eps;
  float* out;  // [rows, width]
};

struct RopeArgs {
  Rows rows;
  int64_t heads, head_dim;
  const float* qkv;              // [rows, (heads + 2 × KV heads) × head_dim]
  const float *cos, *sin;        // [positions, head_dim / 2]
  const float *q_norm, *k_norm;  // [head_dim], or null
  bool norm_first;
  float eps;
  float* q;  // [rows, heads, head_dim]
};

struct AttentionArgs {
  Rows rows;
  int64_t heads, head_dim;
  const float* q;          // [rows, heads, head_dim]
  const float* tau;        // [slots, heads]
  const float* gains;      // [rows]
  float* out;              // [rows, heads, head_dim]
  int64_t top;             // How many weights the entropy is taken over.
  float* entropy;          // [rows, heads], or null
  const float* key_bias;   // [KV heads, head_dim]: what the cached keys lack, before RoPE; or null
  const float *cos, *sin;  // [positions, head_dim / 2]
};

constexpr int32_t kNotForced = -1;  // In a draw: sample the token.
constexpr float kFailed = -1;       // In place of a sampled token: the logits were not all finite.

// A row of the table of draws, of the `integers`, `reals` and `biases` of `SlotArrays`, and of the sampler's output.
struct Draw {
  int32_t output, slot, leader, position, forced;
};
struct SlotIntegers {
  int64_t rng_key, top_k, prompt_length;
};
struct SlotReals {
  float temperature, top_p, min_p, repetition, presence, frequency, gate;

  bool has_penalty() const { return repetition != 1 || presence != 0 || frequency != 0; }
};
struct Bias {
  float token, amount, end;
};
struct Sampled {
  float token, logprob, entropy;
};

struct SampleArgs {
  int64_t count, vocab, width, max_biases;
  const float* logits;  // [outputs, vocab]
  const Draw* draws;
  const SlotIntegers* integers;
  const SlotReals* reals;
  const Bias* biases;            // [slots, max_biases]
  const int32_t* tables;         // [slots, width]
  const int32_t* cached_tokens;  // [pages, kSide]
  bool measure;
  Sampled* out;

  // The token at an earlier position of a draw's trace.
  int32_t token_at(const Draw& draw, int64_t position) const {
    return cached_tokens[int64_t{tables[draw.leader * width + position / kSide]} * kSide + position % kSide];
  }
};

using AddNorm = void (*)(Pool&, const NormArgs&);
using Sample = void (*)(Pool&, const SampleArgs&);
template <class T>
using Linear = void (*)(Pool&, const LinearArgs&, const Matrix<T>&);
template <class T>
using RotateAndStore = void (*)(Pool&, const RopeArgs&, const Cache<T>&);
template <class T>
using Attend = void (*)(Pool&, const AttentionArgs&, const Cache<T>&);
template <class T>
using MultiplyIdly = double (*)(Pool&, int64_t rounds, T);
using AddUp = void (*)(Pool&, const float*, int64_t count);

// Read with std::get and the type of the kernel.
using Kernels =
    std::tuple<Linear<float>, Linear<BFloat16>, RotateAndStore<float>, RotateAndStore<Float16>, Attend<float>,
               Attend<Float16>, AddNorm, Sample, MultiplyIdly<float>, MultiplyIdly<BFloat16>, AddUp>;

// Each is defined in its file under isa/, on the architectures that have it.
extern const Kernels kAvx512Bf16, kAvx512, kAvx2, kNeon, kPortable;

}  // namespace thermo
