// The Python module: it picks an instruction set, checks every argument, and runs the kernel without the GIL.
// It takes plain buffers and links no libtorch, so it builds without torch and outlives a torch upgrade.
#include <pybind11/stl.h>
#include <unistd.h>

#include <chrono>
#include <map>
#include <memory>

#include "buffers.h"
#include "packing.h"

namespace thermo {
namespace {

// Those that this CPU can run, fastest first.
std::vector<std::pair<std::string, const Kernels*>> instruction_sets() {
  std::vector<std::pair<std::string, const Kernels*>> sets;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f");
#if defined(THERMO_EMULATE_BF16)
  const bool bf16 = avx2;
#else
  const bool bf16 = avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512bw");
#endif
  if (bf16) sets.emplace_back("avx512_bf16", &kAvx512Bf16);
  if (avx512) sets.emplace_back("avx512", &kAvx512);
  if (avx2) sets.emplace_back("avx2", &kAvx2);
#elif defined(__aarch64__)
  sets.emplace_back("neon", &kNeon);
#endif
  sets.emplace_back("portable", &kPortable);
  return sets;
}

using Floats = Array<float>;
using ConstFloats = Array<const float>;
using Indices = Array<const int32_t>;
constexpr bool kOptional = true;
constexpr int64_t kMaxVocab = 1 << 24;  // Tokens travel as float32.
template <class Struct, class Field>
constexpr int64_t kFields = sizeof(Struct) / sizeof(Field);

void check_draw(const SampleArgs& args, const Draw& draw, int64_t outputs, int64_t slots, int64_t pages) {
  require(all_below(&draw.output, 1, outputs) && draw.forced < args.vocab, "a draw lies outside the logits");
  require(all_below(&draw.slot, 1, slots) && all_below(&draw.leader, 1, slots), "a draw names no slot");
  const SlotReals& x = args.reals[draw.slot];
  require(x.temperature >= 0 && x.temperature < 1e30f && x.top_p >= 0 && x.min_p >= 0 && x.min_p <= 1 &&
              x.repetition > 0 && x.repetition < kInfinity && std::fabs(x.presence) + std::fabs(x.frequency) < 1e9f,
          "a draw's settings are out of range");
  const Bias* const biases = args.biases + draw.slot * args.max_biases;
  for (const Bias* bias = biases; bias < biases + args.max_biases && bias->end; ++bias) {
    require(bias->token >= 0 && bias->token < args.vocab && std::fabs(bias->amount) < 1e31f, "a bias is out of range");
  }
  if (!x.has_penalty()) return;
  require(0 <= draw.position && draw.position <= args.width * kSide, "a position lies outside its page table");
  require(all_below(args.tables + draw.leader * args.width, ceil_div(draw.position, kSide), pages),
          "a page number lies outside the cache");
  for (int64_t position = 0; position < draw.position; ++position) {
    const int32_t token = args.token_at(draw, position);
    require(0 <= token && token < args.vocab, "an earlier token lies outside the vocabulary");
  }
}

// One kernel call whose shapes have been checked. It computes the first `rows` rows of its arrays.
using Call = std::function<void(Pool&, int64_t rows)>;

// The CPU's counterpart of a CUDA graph: a step's kernel calls, which run again with no Python between them.
struct Graph {
  std::vector<std::pair<std::string_view, Call>> calls;
  std::vector<py::object> arrays;  // Kept alive, since the calls point into them.
  int64_t max_rows = INT64_MAX;
};

class Cpu {
 public:
  Cpu(const std::string& instruction_set, int threads) {
    for (const auto& [name, kernels] : instruction_sets()) {
      if (name == instruction_set) kernels_ = kernels;
    }
    require(kernels_, "this CPU lacks that instruction set");
    require(threads >= 1, "threads must be at least 1");
    pool_ = std::make_unique<Pool>(threads);
  }

  // A forked child has none of the pool's threads, so it could not join them.
  ~Cpu() {
    if (getpid() != process_) static_cast<void>(pool_.release());
  }

  void pack(py::handle weight_in, py::handle columns_in, py::handle matrix_in) {
    with_element_type<BFloat16>(matrix_in, [&](auto zero) {
      using T = decltype(zero);
      const Array<const T> weight("weight", weight_in, {kAny, kAny});
      const Indices columns("columns", columns_in, {weight[0]});
      const MatrixArray<T> matrix(matrix_in, weight[1]);
      require(all_below(columns.data(), weight[0], matrix[0] * 2 * kSide), "a column lies outside the matrix");
      run("pack", [&](Pool& pool) {
        thermo::pack<T>(pool, weight.data(), weight[0], weight[1], columns.data(), matrix.get());
      });
    });
  }

  void store_tokens(py::handle tokens_in, py::handle positions_in, py::handle slots_in, py::handle tables_in,
                    py::handle gains_in, py::handle reals_in, py::handle sampled_in, py::handle cached_in) {
    const CheckedRows rows(positions_in, slots_in, tables_in);
    const Array<int32_t> tokens("tokens", tokens_in, {rows.all.count}), cached("cached", cached_in, {kAny, kSide});
    const ConstFloats sampled("sampled", sampled_in, {kAny, kFields<Sampled, float>});
    const Floats gains("gains", gains_in, {tokens[0]});
    const ConstFloats reals("reals", reals_in, {rows.slots, kFields<SlotReals, float>});
    launch("store_tokens", tokens[0],
           {tokens_in, positions_in, slots_in, tables_in, gains_in, reals_in, sampled_in, cached_in},
           [rows, gains = gains.data(), reals = reinterpret_cast<const SlotReals*>(reals.data()),
            tokens = tokens.data(), cached = cached.data(), pages = cached[0], draws = sampled[0],
            sampled = reinterpret_cast<const Sampled*>(sampled.data())](Pool&, int64_t count) {
             const Rows checked = rows.writing(count, pages);
             for (int64_t row = 0; row < count; ++row) {
               if (tokens[row] < 0) {
                 require(~tokens[row] < draws, "a token names a draw that was not made");
                 const Sampled& drawn = sampled[~tokens[row]];
                 tokens[row] = drawn.token >= 0 && drawn.token < kMaxVocab ? drawn.token : 0;
                 if (drawn.entropy <= reals[checked.slots[row]].gate) gains[row] = 0;
               }
               cached[checked.page(row) * kSide + checked.positions[row] % kSide] = tokens[row];
             }
           });
  }

  void unpack(py::handle matrix_in, py::handle columns_in, py::handle out_in) {
    with_element_type<BFloat16>(matrix_in, [&](auto zero) {
      using T = decltype(zero);
      const Floats out("out", out_in, {kAny, kAny});
      const Indices columns("columns", columns_in, {out[0]});
      launch("unpack", out[0], {matrix_in, columns_in, out_in},
             [matrix = MatrixArray<T>(matrix_in, out[1]).get(), columns = columns.data(), depth = out[1],
              out = out.data()](Pool& pool, int64_t rows) {
               require(all_below(columns, rows, matrix.slabs * 2 * kSide), "a column lies outside the matrix");
               thermo::unpack<T>(pool, matrix, columns, rows, depth, out);
             });
    });
  }

  void linear(py::handle x_in, py::handle matrix_in, py::handle bias_in, bool gated, py::handle out_in) {
    with_element_type<BFloat16>(matrix_in, [&](auto zero) {
      using T = decltype(zero);
      const ConstFloats x("x", x_in, {kAny, kAny});
      const MatrixArray<T> matrix(matrix_in, x[1]);
      const ConstFloats bias("bias", bias_in, {matrix[0] * 2 * kSide}, kOptional);
      const Floats out("out", out_in, {x[0], kAny});
      require(x[1] > 0 && ceil_div(out[1], gated ? kSide : 2 * kSide) == matrix[0], "out does not fit the matrix");
      LinearArgs args{x[0], x[1], out[1], x.data(), bias.data(), gated, out.data()};
      launch("linear", x[0], {x_in, matrix_in, bias_in, out_in},
             [args, kernel = std::get<Linear<T>>(*kernels_), matrix = matrix.get()](Pool& pool, int64_t rows) mutable {
               args.rows = rows;
               kernel(pool, args, matrix);
             });
    });
  }

  void add_norm(py::handle residual_in, py::handle update_in, py::handle weight_in, float eps, py::handle out_in) {
    const Floats residual("residual", residual_in, {kAny, kAny}), out("out", out_in, {residual[0], residual[1]});
    const ConstFloats update("update", update_in, {residual[0], residual[1]}, kOptional);
    const ConstFloats weight("weight", weight_in, {residual[1]});
    NormArgs args{residual[0], residual[1], residual.data(), update.data(), weight.data(), eps, out.data()};
    launch("add_norm", residual[0], {residual_in, update_in, weight_in, out_in},
           [args, kernel = std::get<AddNorm>(*kernels_)](Pool& pool, int64_t rows) mutable {
             args.rows = rows;
             kernel(pool, args);
           });
  }

  void rotate_and_store(py::handle qkv_in, py::handle cos_in, py::handle sin_in, py::handle q_norm_in,
                        py::handle k_norm_in, bool norm_first, float eps, py::handle positions_in, py::handle slots_in,
                        py::handle tables_in, py::handle cache_in, py::handle q_in) {
    with_element_type<Float16>(cache_in, [&](auto zero) {
      using T = decltype(zero);
      const CheckedRows rows(positions_in, slots_in, tables_in);
      const Floats q("q", q_in, {rows.all.count, kAny, kAny});
      const int64_t heads = q[1], size = q[2];
      require(size % 2 == 0, "the head size must be even");
      const CacheArray<T> cache(cache_in, size);
      const ConstFloats qkv("qkv", qkv_in, {q[0], (heads + 2 * cache[1]) * size});
      const ConstFloats cos("cos", cos_in, {rows.all.width * kSide, size / 2}), sin("sin", sin_in, {cos[0], cos[1]});
      const ConstFloats q_norm("q_norm", q_norm_in, {size}, kOptional), k_norm("k_norm", k_norm_in, {size}, kOptional);
      RopeArgs args{rows.all,      heads,         size,       qkv.data(), cos.data(), sin.data(),
                    q_norm.data(), k_norm.data(), norm_first, eps,        q.data()};
      launch("rotate", q[0],
             {qkv_in, cos_in, sin_in, q_norm_in, k_norm_in, positions_in, slots_in, tables_in, cache_in, q_in},
             [args, rows, kernel = std::get<RotateAndStore<T>>(*kernels_), cache = cache.get()](Pool& pool,
                                                                                                int64_t count) mutable {
               args.rows = rows.writing(count, cache.pages);
               kernel(pool, args, cache);
             });
    });
  }

  void attend(py::handle q_in, py::handle tau_in, py::handle gains_in, py::handle positions_in, py::handle slots_in,
              py::handle tables_in, py::handle cache_in, py::handle out_in, int top, py::handle entropy_in,
              py::handle key_bias_in, py::handle cos_in, py::handle sin_in) {
    with_element_type<Float16>(cache_in, [&](auto zero) {
      using T = decltype(zero);
      const CheckedRows rows(positions_in, slots_in, tables_in);
      const ConstFloats q("q", q_in, {rows.all.count, kAny, kAny});
      const ConstFloats tau("tau", tau_in, {rows.slots, q[1]}), gains("gains", gains_in, {q[0]});
      const Floats out("out", out_in, {q[0], q[1], q[2]}), entropy("entropy", entropy_in, {q[0], q[1]}, kOptional);
      const CacheArray<T> cache(cache_in, q[2]);
      require(q[1] > 0 && q[1] % cache[1] == 0, "query heads must be a multiple of KV heads");
      require(entropy_in.is_none() ? top == 0 : top > 0, "entropy and top go together");
      require(q[2] % 2 == 0, "the head size must be even");
      const ConstFloats key_bias("key_bias", key_bias_in, {cache[1], q[2]}, kOptional);
      const ConstFloats cos("cos", cos_in, {rows.all.width * kSide, q[2] / 2}), sin("sin", sin_in, {cos[0], cos[1]});
      AttentionArgs args{rows.all,   q[1], q[2],           q.data(),        tau.data(), gains.data(),
                         out.data(), top,  entropy.data(), key_bias.data(), cos.data(), sin.data()};
      launch("attend", q[0],
             {q_in, tau_in, gains_in, positions_in, slots_in, tables_in, cache_in, out_in, entropy_in, key_bias_in,
              cos_in, sin_in},
             [args, rows, kernel = std::get<Attend<T>>(*kernels_), cache = cache.get()](Pool& pool,
                                                                                        int64_t count) mutable {
               args.rows = rows.reading(count, cache.pages);
               kernel(pool, args, cache);
             });
    });
  }

  void sample(py::handle logits_in, py::handle draws_in, py::handle integers_in, py::handle reals_in,
              py::handle biases_in, py::handle tables_in, py::handle cached_in, bool measure, py::handle out_in) {
    const ConstFloats logits("logits", logits_in, {kAny, kAny});
    const Indices draws("draws", draws_in, {kAny, kFields<Draw, int32_t>});
    const Indices tables("tables", tables_in, {kAny, kAny}), cached("cached", cached_in, {kAny, kSide});
    const Array<const int64_t> integers("integers", integers_in, {tables[0], kFields<SlotIntegers, int64_t>});
    const ConstFloats reals("reals", reals_in, {tables[0], kFields<SlotReals, float>});
    const ConstFloats biases("biases", biases_in, {tables[0], kAny, kFields<Bias, float>});
    require(biases[1] > 0, "there is no room for a bias");
    const Floats out("out", out_in, {draws[0], kFields<Sampled, float>});
    const SampleArgs args{draws[0],
                          logits[1],
                          tables[1],
                          biases[1],
                          logits.data(),
                          reinterpret_cast<const Draw*>(draws.data()),
                          reinterpret_cast<const SlotIntegers*>(integers.data()),
                          reinterpret_cast<const SlotReals*>(reals.data()),
                          reinterpret_cast<const Bias*>(biases.data()),
                          tables.data(),
                          cached.data(),
                          measure,
                          reinterpret_cast<Sampled*>(out.data())};
    require(args.vocab > 0 && args.vocab <= kMaxVocab, "the vocabulary must have 1 to 2^24 tokens");
    run("sample", [&](Pool& pool) {
      for (int64_t i = 0; i < args.count; ++i) check_draw(args, args.draws[i], logits[0], tables[0], cached[0]);
      std::get<Sample> (*kernels_)(pool, args);
    });
  }

  // The kernel calls that `compute` makes are kept, and not run.
  Graph record(const py::function& compute) {
    Graph graph;
    const std::unique_ptr<Cpu, void (*)(Cpu*)> afterwards(this, [](Cpu* self) { self->recording_ = nullptr; });
    recording_ = &graph;
    compute();
    return graph;
  }

  void replay(const Graph& graph, int64_t rows) {
    require(0 <= rows && rows <= graph.max_rows, "the graph has too few rows");
    const py::gil_scoped_release released;
    const std::lock_guard<std::mutex> lock(busy_);
    for (const auto& [name, call] : graph.calls) timed(name, call, rows);
  }

  double multiply_idly(int64_t rounds, bool narrow) {
    double operations = 0;
    run("ceilings", [&](Pool& pool) {
      operations = narrow ? std::get<MultiplyIdly<BFloat16>>(*kernels_)(pool, rounds, {})
                          : std::get<MultiplyIdly<float>>(*kernels_)(pool, rounds, {});
    });
    return operations;
  }

  void add_up(py::handle values_in) {
    const ConstFloats values("values", values_in, {kAny});
    run("ceilings", [&](Pool& pool) { std::get<AddUp> (*kernels_)(pool, values.data(), values[0]); });
  }

  // Spent inside each kernel so far.
  std::map<std::string_view, double> seconds() {
    const std::lock_guard<std::mutex> lock(busy_);
    return seconds_;
  }

 private:
  // Runs the call now, or adds it to the graph that is being recorded.
  void launch(std::string_view name, int64_t rows, std::initializer_list<py::handle> arrays, Call call) {
    if (!recording_) return run(name, call, rows);
    recording_->calls.emplace_back(name, std::move(call));
    recording_->max_rows = std::min(recording_->max_rows, rows);
    for (const py::handle array : arrays) recording_->arrays.push_back(py::reinterpret_borrow<py::object>(array));
  }

  template <class Kernel, class... Args>
  void run(std::string_view name, const Kernel& kernel, Args... args) {
    const py::gil_scoped_release released;
    const std::lock_guard<std::mutex> lock(busy_);
    timed(name, kernel, args...);
  }

  template <class Kernel, class... Args>
  void timed(std::string_view name, const Kernel& kernel, Args... args) {
    const auto began = std::chrono::steady_clock::now();
    kernel(*pool_, args...);
    seconds_[name] += std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
  }

  Graph* recording_ = nullptr;
  const Kernels* kernels_ = nullptr;
  std::unique_ptr<Pool> pool_;
  std::mutex busy_;
  std::map<std::string_view, double> seconds_;  // Guarded by `busy_`.
  const pid_t process_ = getpid();
};

}  // namespace

void bind_drafter(py::module_& module);
void bind_worklist(py::module_& module);

PYBIND11_MODULE(_cpu, module) {
  bind_drafter(module);
  bind_worklist(module);
  module.attr("SIDE") = kSide;
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const auto& set : instruction_sets()) names.push_back(set.first);
    return names;
  });
  py::class_<Graph>(module, "Graph");
  py::class_<Cpu>(module, "Cpu")
      .def(py::init<const std::string&, int>())
      .def("pack", &Cpu::pack)
      .def("store_tokens", &Cpu::store_tokens)
      .def("unpack", &Cpu::unpack)
      .def("linear", &Cpu::linear)
      .def("add_norm", &Cpu::add_norm)
      .def("rotate_and_store", &Cpu::rotate_and_store)
      .def("attend", &Cpu::attend)
      .def("sample", &Cpu::sample)
      .def("record", &Cpu::record)
      .def("replay", &Cpu::replay)
      .def("multiply_idly", &Cpu::multiply_idly)
      .def("add_up", &Cpu::add_up)
      .def("seconds", &Cpu::seconds);
}

}  // namespace thermo
