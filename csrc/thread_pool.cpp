#include "thread_pool.h"

#include <chrono>

namespace stoker {
namespace {

// How long an idle thread spins before it sleeps: enough to bridge the gap between two steps.
constexpr auto kSpinTime = std::chrono::milliseconds(2);
constexpr int kSpinsBeforeYield = 64;

// Spins briefly and returns true once `done()` holds. Otherwise yields the core and returns false.
template <class Done>
bool spin_until(Done done) {
  for (int i = 0; i < kSpinsBeforeYield; ++i) {
    if (done()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

ThreadPool::ThreadPool(int threads, int64_t* heartbeat_counter)
    : size_(threads),
      heartbeat_counter_(heartbeat_counter ? heartbeat_counter : &dummy_counter_),
      ranges_(new TaskRange[threads]) {
  for (int thread = 1; thread < threads; ++thread) {
    workers_.emplace_back(&ThreadPool::worker_loop, this, thread);
  }
}

ThreadPool::~ThreadPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    ++job_id_;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

int ThreadPool::TaskRange::pop(bool from_front) {
  uint64_t old = bounds.load(std::memory_order_relaxed);
  for (;;) {
    const uint32_t first = old >> 32, last = uint32_t(old);
    if (first >= last) return -1;
    if (bounds.compare_exchange_weak(old, from_front ? old + (uint64_t{1} << 32) : old - 1)) {
      return from_front ? first : last - 1;
    }
  }
}

void ThreadPool::run_parallel(int tasks, const void* body, Call call) {
  body_ = body;
  call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  for (int thread = 0; thread < size_; ++thread) {
    const uint64_t first = uint64_t(tasks) * thread / size_;
    const uint64_t last = uint64_t(tasks) * (thread + 1) / size_;
    ranges_[thread].bounds.store(first << 32 | last, std::memory_order_release);
  }
  ++job_id_;
  if (sleepers_ > 0) {
    const std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  drain(0);
  while (!spin_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
  }
}

// Runs this thread's own tasks, and then steals until none is left.
void ThreadPool::drain(int thread) {
  int finished = 0;
  for (int i = 0; i < size_; ++i) {
    // The job cannot finish while this thread holds a task, so `body_` is read only after a pop.
    for (int task; (task = ranges_[(thread + i) % size_].pop(i == 0)) >= 0; ++finished) {
      call_(body_, task, thread);
      if (thread == 0) tick();
    }
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void ThreadPool::worker_loop(int thread) {
  for (uint64_t seen = 0;;) {
    seen = wait_for_job(seen);
    if (stopping_) return;
    drain(thread);
  }
}

uint64_t ThreadPool::wait_for_job(uint64_t seen) {
  const auto posted = [&] { return job_id_ != seen; };
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!spin_until(posted)) {
    if (std::chrono::steady_clock::now() < deadline) continue;
    std::unique_lock lock(mutex_);
    ++sleepers_;
    wake_.wait(lock, posted);
    --sleepers_;
  }
  return job_id_;
}

}  // namespace stoker
