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
      require(columns.all_below(matrix[0] * 2 * kSide), "a column lies outside the matrix");
      run("pack", thermo::pack<T>, weight.data(), weight[0], weight[1], columns.data(), matrix.get());
    });
  }

  void unpack(py::handle matrix_in, py::handle columns_in, py::handle out_in) {
    with_element_type<BFloat16>(matrix_in, [&](auto zero) {
      using T = decltype(zero);
      const Floats out("out", out_in, {kAny, kAny});
      const Indices columns("columns", columns_in, {out[0]});
      const MatrixArray<T> matrix(matrix_in, out[1]);
      require(columns.all_below(matrix[0] * 2 * kSide), "a column lies outside the matrix");
      run("unpack", thermo::unpack<T>, matrix.get(), columns.data(), out[0], out[1], out.data());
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
      run("linear", std::get<Linear<T>>(*kernels_),
          LinearArgs{x[0], x[1], out[1], x.data(), bias.data(), gated, out.data()}, matrix.get());
    });
  }

  void add_norm(py::handle residual_in, py::handle update_in, py::handle weight_in, float eps, py::handle out_in) {
    const Floats residual("residual", residual_in, {kAny, kAny}), out("out", out_in, {residual[0], residual[1]});
    const ConstFloats update("update", update_in, {residual[0], residual[1]}, kOptional);
    const ConstFloats weight("weight", weight_in, {residual[1]});
    run("add_norm", std::get<AddNorm>(*kernels_),
        NormArgs{residual[0], residual[1], residual.data(), update.data(), weight.data(), eps, out.data()});
  }

  void rotate_and_store(py::handle qkv_in, py::handle cos_in, py::handle sin_in, py::handle q_norm_in,
                        py::handle k_norm_in, bool norm_first, float eps, const StepRows& rows, py::handle cache_in,
                        py::handle q_in) {
    with_element_type<Float16>(cache_in, [&](auto zero) {
      using T = decltype(zero);
      const Floats q("q", q_in, {rows.count(), kAny, kAny});
      const int64_t heads = q[1], size = q[2];
      require(size % 2 == 0, "the head size must be even");
      const CacheArray<T> cache(cache_in, size);
      const ConstFloats qkv("qkv", qkv_in, {q[0], (heads + 2 * cache[1]) * size});
      const ConstFloats cos("cos", cos_in, {q[0], size / 2}), sin("sin", sin_in, {q[0], size / 2});
      const ConstFloats q_norm("q_norm", q_norm_in, {size}, kOptional), k_norm("k_norm", k_norm_in, {size}, kOptional);
      const RopeArgs args{rows.within(cache[0]), heads,         size,       qkv.data(), cos.data(), sin.data(),
                          q_norm.data(),         k_norm.data(), norm_first, eps,        q.data()};
      run("rotate", std::get<RotateAndStore<T>>(*kernels_), args, cache.get());
    });
  }

  void attend(py::handle q_in, py::handle tau_in, const StepRows& rows, py::handle cache_in, py::handle out_in, int top,
              py::handle entropy_in) {
    with_element_type<Float16>(cache_in, [&](auto zero) {
      using T = decltype(zero);
      const ConstFloats q("q", q_in, {rows.count(), kAny, kAny}), tau("tau", tau_in, {q[0], q[1]});
      const Floats out("out", out_in, {q[0], q[1], q[2]}), entropy("entropy", entropy_in, {q[0], q[1]}, kOptional);
      const CacheArray<T> cache(cache_in, q[2]);
      require(q[1] > 0 && q[1] % cache[1] == 0, "query heads must be a multiple of KV heads");
      require(entropy_in.is_none() ? top == 0 : top > 0, "entropy and top go together");
      const AttentionArgs args{rows.within(cache[0]), q[1], q[2], q.data(), tau.data(), out.data(), top,
                               entropy.data()};
      run("attend", std::get<Attend<T>>(*kernels_), args, cache.get());
    });
  }

  void sample(py::handle logits_in, py::handle integers_in, py::handle reals_in, py::handle seen_in, bool measure,
              py::handle out_in) {
    const ConstFloats logits("logits", logits_in, {kAny, kAny});
    const Array<const int64_t> integers("integers", integers_in, {kAny, sizeof(DrawIntegers) / sizeof(int64_t)});
    const ConstFloats reals("reals", reals_in, {integers[0], sizeof(DrawReals) / sizeof(float)});
    const Floats out("out", out_in, {integers[0], sizeof(Drawn) / sizeof(float)});
    const Indices seen("seen", seen_in, {kAny});
    const SampleArgs args{integers[0],
                          logits[1],
                          logits.data(),
                          reinterpret_cast<const DrawIntegers*>(integers.data()),
                          reinterpret_cast<const DrawReals*>(reals.data()),
                          seen.data(),
                          measure,
                          reinterpret_cast<Drawn*>(out.data())};
    require(args.vocab > 0 && args.vocab <= 1 << 24, "the vocabulary must have 1 to 2^24 tokens");
    require(seen.all_below(args.vocab), "a seen token lies outside the vocabulary");
    for (int64_t i = 0; i < args.count; ++i) {
      const DrawIntegers& n = args.integers[i];
      const DrawReals& x = args.reals[i];
      require(0 <= n.row && n.row < logits[0] && n.forced < args.vocab, "a draw lies outside the logits");
      require(0 <= n.seen_begin && n.seen_begin <= n.seen_end && n.seen_end <= seen[0], "a draw lies outside seen");
      require(x.temperature >= 0 && x.temperature < 1e30f && x.top_p >= 0 && x.min_p >= 0 && x.min_p <= 1 &&
                  x.penalty > 0 && x.penalty < kInfinity,
              "a draw's settings are out of range");
    }
    run("sample", std::get<Sample>(*kernels_), args);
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
    run("ceilings", std::get<AddUp>(*kernels_), values.data(), values[0]);
  }

  // Spent inside each kernel so far.
  std::map<std::string_view, double> seconds() const { return seconds_; }

 private:
  template <class Kernel, class... Args>
  void run(std::string_view name, Kernel kernel, const Args&... args) {
    std::chrono::duration<double> spent;
    {
      const py::gil_scoped_release released;
      const std::lock_guard<std::mutex> lock(busy_);
      const auto began = std::chrono::steady_clock::now();
      kernel(*pool_, args...);
      spent = std::chrono::steady_clock::now() - began;
    }
    seconds_[name] += spent.count();
  }

  const Kernels* kernels_ = nullptr;
  std::unique_ptr<Pool> pool_;
  std::mutex busy_;
  std::map<std::string_view, double> seconds_;  // Guarded by the GIL.
  const pid_t process_ = getpid();
};

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  module.attr("SIDE") = kSide;
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const auto& set : instruction_sets()) names.push_back(set.first);
    return names;
  });
  py::class_<StepRows>(module, "Rows")
      .def(py::init<py::handle, py::handle, py::handle>())
      .def("assign", [](StepRows& self, const StepRows& other) { self = other; });
  py::class_<Cpu>(module, "Cpu")
      .def(py::init<const std::string&, int>())
      .def("pack", &Cpu::pack)
      .def("unpack", &Cpu::unpack)
      .def("linear", &Cpu::linear)
      .def("add_norm", &Cpu::add_norm)
      .def("rotate_and_store", &Cpu::rotate_and_store)
      .def("attend", &Cpu::attend)
      .def("sample", &Cpu::sample)
      .def("multiply_idly", &Cpu::multiply_idly)
      .def("add_up", &Cpu::add_up)
      .def("seconds", &Cpu::seconds);
}

}  // namespace thermo
