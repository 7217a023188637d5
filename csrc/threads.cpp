#include "threads.h"

#include <chrono>

namespace thermo {
namespace {

// Longer than Python takes between two kernels or two steps, since waking a thread costs more than a small kernel.
constexpr auto kPatience = std::chrono::milliseconds(2);

// Spins for a moment, then offers the core to whatever else wants it.
template <class Condition>
bool spin_until(Condition done) {
  for (int i = 0; i < 64; ++i) {
    if (done()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }
  std::this_thread::yield();
  return done();
}

}  // namespace

Pool::Pool(int threads) : shares_(threads) {
  try {
    for (int worker = 1; worker < threads; ++worker) threads_.emplace_back([this, worker] { serve(worker); });
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  {
    std::lock_guard<std::mutex> lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

float* Pool::scratch(int64_t floats) {
  const size_t lines = floats / 16 + 1;
  if (scratch_.size() < lines) scratch_ = std::vector<Line>(lines);
  return reinterpret_cast<float*>(scratch_.data());
}

void Pool::start(int64_t count, const void* body, Call call) {
  if (count <= 1 || size() == 1) {
    for (int64_t task = 0; task < count; ++task) call(body, task, 0);
    return;
  }
  body_ = body;
  call_ = call;
  for (int worker = 0; worker < size(); ++worker) {
    shares_[worker].next.store(count * worker / size(), std::memory_order_relaxed);
    shares_[worker].end = count * (worker + 1) / size();
  }
  ++epoch_;
  if (asleep_ > 0) {
    std::lock_guard<std::mutex> lock(mutex_);
    wake_.notify_all();
  }
  take_tasks(0);
  // Only workers that came in are waited for, so one that has no core right now delays nobody.
  ++epoch_;
  while (!spin_until([this] { return inside_ == 0; })) {
  }
}

void Pool::take_tasks(int worker) {
  for (int i = 0; i < size(); ++i) {
    Share& share = shares_[(worker + i) % size()];
    for (int64_t task; (task = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;) {
      call_(body_, task, worker);
    }
  }
}

void Pool::serve(int worker) {
  for (uint64_t seen = 0;;) {
    const auto news = [&] { return epoch_ != seen || stopping_; };
    const auto bedtime = std::chrono::steady_clock::now() + kPatience;
    while (!spin_until(news)) {
      if (std::chrono::steady_clock::now() < bedtime) continue;
      std::unique_lock<std::mutex> lock(mutex_);
      ++asleep_;
      wake_.wait(lock, news);
      --asleep_;
    }
    if (stopping_) return;
    seen = epoch_;
    if (seen % 2 == 0) continue;
    ++inside_;
    if (epoch_ == seen) take_tasks(worker);
    --inside_;
  }
}

}  // namespace thermo
