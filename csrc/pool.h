// The process's one pool of compute threads. The caller is thread 0.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace stoker {

class Pool {
 public:
  // `counter`, if set, moves with each task of thread 0, for a supervisor to watch.
  Pool(int threads, int64_t* counter);
  ~Pool();

  int size() const { return size_; }

  // Runs `body(task, thread)` for each task. A thread starts on its own run of consecutive tasks,
  // so that it streams through memory, and then helps the others. Nobody waits for a thread that
  // holds no task, which matters when the HTTP process has taken its core.
  template <class Body>
  void run(int tasks, const Body& body) {
    if (tasks <= 1 || size_ == 1) {
      for (int task = 0; task < tasks; ++task, tick()) body(task, 0);
      return;
    }
    share(tasks, &body, [](const void* body, int task, int thread) {
      (*static_cast<const Body*>(body))(task, thread);
    });
  }

 private:
  using Call = void (*)(const void* body, int task, int thread);

  // The tasks left of a run. Its owner takes from the front, and helpers from the back.
  struct alignas(64) Run {
    std::atomic<uint64_t> bounds{0};
    int take(bool front);
  };

  void tick() { __atomic_store_n(counter_, *counter_ + 1, __ATOMIC_RELAXED); }
  void share(int tasks, const void* body, Call call);
  void drain(int thread);
  void serve(int thread);
  uint64_t await_job(uint64_t seen);

  const int size_;
  alignas(64) int64_t unwatched_ = 0;
  alignas(64) int64_t* const counter_;
  const std::unique_ptr<Run[]> runs_;
  const void* body_ = nullptr;
  Call call_ = nullptr;
  alignas(64) std::atomic<uint64_t> job_{0};
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> workers_;
};

}  // namespace stoker
