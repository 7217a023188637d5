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

#include "threads.h"

namespace thermo {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLog2E = 1.4426950408889634f;

// Checkpoints store their weights so: the upper half of a float32.
struct BFloat16 {
  uint16_t bits;
};

// Weights, keys and values are all stored as blocks of kSide × kSide, so that one inner loop multiplies by any of them.
// A block's depth is the dimension that is summed over. Its numbers are floats, or integers with float32 scales. Of
// integers, two neighbouring depths lie side by side, since one instruction multiplies both.
constexpr int kSide = 16, kBlock = kSide * kSide;

template <class T>
constexpr bool kScaled = std::is_integral_v<T>;

template <class T>
constexpr int block_index(int depth, int column) {
  return kScaled<T> ? depth / 2 * 2 * kSide + column * 2 + depth % 2 : depth * kSide + column;
}

// A slab is kSlab output columns, a chunk is kSide inputs, and a group is the inputs that share a scale.
constexpr int kSlab = 2 * kSide, kGroupChunks = 16, kGroup = kGroupChunks * kSide;

// Blocks as [2, slabs, chunks], and for integers their scales as [slabs, groups, kSlab]. Padding is zero.
// A slab's halves lie apart, since a processor fetches two streams from memory faster than one.
template <class T>
struct Matrix {
  T* data;
  float* scales;
  int64_t slabs, chunks;

  int64_t groups() const { return ceil_div(chunks, kGroupChunks); }
  T* block(int64_t slab, int64_t chunk, int half) const {
    return data + ((half * slabs + slab) * chunks + chunk) * kBlock;
  }
  T& at(int64_t column, int64_t depth) const {
    return block(column / kSlab, depth / kSide, column / kSide % 2)[block_index<T>(depth % kSide, column % kSide)];
  }
  float& scale(int64_t column, int64_t group) const {
    return scales[(column / kSlab * groups() + group) * kSlab + column % kSlab];
  }
};

// One layer's pages of kSide tokens. For each KV head a page has `chunks` blocks of keys and as many of values, where a
// chunk is kSide of the head's size, and `chunks` is even. A key is a column of its blocks, and a value is a depth of
// its blocks. Integers are followed by a scale for each key, and then one for each value.
template <class T>
struct Cache {
  uint8_t* data;
  int64_t pages, page_bytes, kv_heads, chunks;

  int64_t head_bytes() const { return 2 * (chunks * kBlock * sizeof(T) + kScaled<T> * kSide * sizeof(float)); }
  T* keys(int64_t page, int64_t head) const {
    return reinterpret_cast<T*>(data + page * page_bytes + head * head_bytes());
  }
  float* scales(T* keys) const { return reinterpret_cast<float*>(keys + 2 * chunks * kBlock); }
};

// Where each row of a step stands. kernels/step.py says what rows, slots and draws are.
struct Rows {
  int64_t count, width;
  const int32_t *positions, *slots;  // [count]
  const int32_t* tables;             // [slots, width]

  const int32_t* table(int64_t row) const { return tables + slots[row] * width; }
  int64_t page(int64_t row) const { return table(row)[positions[row] / kSide]; }
};

// Row i of the weights [rows, depth] becomes column columns[i] of a matrix.
struct PackArgs {
  int64_t rows, depth;
  const float* floats;     // The weights, or null if they are
  const BFloat16* halves;  // these.
  const int32_t* columns;  // [rows]
};

struct LinearArgs {
  int64_t rows, depth, columns;
  const float* x;     // [rows, depth]
  const float* bias;  // [slabs × kSlab], or null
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

// A head's query may be followed by its output gate, so that `query_size` is head_dim, or twice that.
struct RopeArgs {
  Rows rows;
  int64_t heads, head_dim, query_size;
  int64_t pairs;                 // RoPE turns channel i with channel i + pairs, for each i below it. It may be 0.
  const float* qkv;              // [rows, heads × query_size + 2 × KV heads × head_dim]
  const float *cos, *sin;        // [positions, pairs]
  const float *q_norm, *k_norm;  // [head_dim], or null
  bool norm_first;
  float eps;
  float* q;  // [rows, heads, query_size]
};

struct AttentionArgs {
  Rows rows;
  int64_t heads, head_dim, query_size;
  const float* q;          // [rows, heads, query_size]
  const float* tau;        // [slots, heads]
  const float* gains;      // [rows]
  float* out;              // [rows, heads, head_dim]
  int64_t top;             // How many weights the entropy is taken over.
  float* entropy;          // [rows, heads], or null
  const float* key_bias;   // [KV heads, head_dim]: what the cached keys lack, before RoPE; or null
  const float *cos, *sin;  // [positions, head_dim / 2], with a key bias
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

template <class T>
struct MatrixKernels {
  void (*pack)(Pool&, const PackArgs&, const Matrix<T>&);
  void (*linear)(Pool&, const LinearArgs&, const Matrix<T>&);
  double (*multiply_idly)(Pool&, int64_t rounds);
};

template <class T>
struct CacheKernels {
  void (*rotate_and_store)(Pool&, const RopeArgs&, const Cache<T>&);
  void (*attend)(Pool&, const AttentionArgs&, const Cache<T>&);
};

struct DeltaNetArgs;  // In delta_net.h.

struct Kernels {
  std::tuple<MatrixKernels<float>, MatrixKernels<int16_t>> matrix;
  std::tuple<CacheKernels<float>, CacheKernels<int16_t>, CacheKernels<int8_t>> cache;
  void (*add_norm)(Pool&, const NormArgs&);
  void (*delta_net)(Pool&, const DeltaNetArgs&);
  void (*sample)(Pool&, const SampleArgs&);
  void (*add_up)(Pool&, float* values, int64_t count, bool rewrite);
};

// Each is defined in its file under isa/, on the architectures that have it.
extern const Kernels kAvx512Vnni, kAvx512, kAvxVnni, kAvx2, kNeon, kPortable;

}  // namespace thermo
