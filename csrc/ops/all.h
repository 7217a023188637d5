// Every operation, written once. A file under isa/ includes this inside its own namespace, after it has defined:
//   Vec                       a vector of floats
//   multiply_add              a × b + c
//   load_halves               a Vec from as many float16s
//   kTileRows, kTileVectors   how many sums fit in its registers
//
// One rule holds throughout: the order in which an output is summed depends on neither the other rows nor the threads.

// clang-format off: each builds on those before it.
#include "vector.h"
#include "tile.h"
#include "linear.h"
#include "norm.h"
#include "rope.h"
#include "entropy.h"
#include "key_bias.h"
#include "attention.h"
#include "sample.h"
#include "ceilings.h"
// clang-format on

constexpr Kernels kKernels{
    linear<float>, linear<BFloat16>, rotate_and_store<float>, rotate_and_store<Float16>, attend<float>, attend<Float16>,
    add_norm,      sample,           multiply_idly<float>,    multiply_idly<BFloat16>,   add_up};
