// The process's only pool of compute threads, with work stealing. The caller is thread 0.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace stoker {

class ThreadPool {
 public:
  // `heartbeat_counter` may be null. It is incremented after each task of thread 0, so that the
  // supervisor can tell a long operation from a hang.
  ThreadPool(int threads, int64_t* heartbeat_counter);
  ~ThreadPool();

  int size() const { return size_; }

  // Runs `body(task, thread)` for each task. A thread starts on its own range of consecutive tasks,
  // so that it streams through memory, and then steals from the others. The caller never waits for
  // a thread that holds no task, which matters when an API server has taken that thread's core.
  template <class Body>
  void run(int tasks, const Body& body) {
    if (tasks <= 1 || size_ == 1) {
      for (int task = 0; task < tasks; ++task, tick()) body(task, 0);
      return;
    }
    run_parallel(tasks, &body, [](const void* body, int task, int thread) {
      (*static_cast<const Body*>(body))(task, thread);
    });
  }

 private:
  using Call = void (*)(const void* body, int task, int thread);

  // The remaining tasks of one thread, as `first << 32 | last`. The owner pops from the front, and
  // other threads steal from the back.
  struct alignas(64) TaskRange {
    std::atomic<uint64_t> bounds{0};
    int pop(bool from_front);  // Returns -1 if the range is empty.
  };

  void tick() { __atomic_store_n(heartbeat_counter_, *heartbeat_counter_ + 1, __ATOMIC_RELAXED); }
  void run_parallel(int tasks, const void* body, Call call);
  void drain(int thread);
  void worker_loop(int thread);
  uint64_t wait_for_job(uint64_t seen);

  const int size_;
  alignas(64) int64_t dummy_counter_ = 0;
  alignas(64) int64_t* const heartbeat_counter_;
  const std::unique_ptr<TaskRange[]> ranges_;
  const void* body_ = nullptr;
  Call call_ = nullptr;
  alignas(64) std::atomic<uint64_t> job_id_{0};
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> workers_;
};

}  // namespace stoker
