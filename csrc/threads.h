// A thread pool for many short parallel loops in a row, and the scratch memory that they use.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace thermo {

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int size() const { return static_cast<int>(shares_.size()); }

  // Calls body(task, worker) once for each task below `count`. A worker takes its own share of the tasks in order,
  // so that it can prefetch the next one, and then helps the others. One loop runs at a time.
  template <class Body>
  void run(int64_t count, const Body& body) {
    start(count, &body,
          [](const void* self, int64_t task, int worker) { (*static_cast<const Body*>(self))(task, worker); });
  }

  // Aligned to a cache line, and valid until the next call.
  float* scratch(int64_t floats);

 private:
  using Call = void (*)(const void*, int64_t, int);
  struct alignas(64) Share {
    std::atomic<int64_t> next{0};
    int64_t end = 0;
  };
  struct alignas(64) Line {
    float values[16];
  };

  void start(int64_t count, const void* body, Call call);
  void take_tasks(int worker);
  void serve(int worker);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> threads_;
  std::vector<Line> scratch_;
  const void* body_ = nullptr;
  Call call_ = nullptr;
  std::atomic<uint64_t> epoch_{0};  // Odd while a loop is open to workers.
  std::atomic<int> inside_{0}, asleep_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace thermo
