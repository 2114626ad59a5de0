#include "pool.h"

#include <chrono>

namespace stoker {
namespace {

// Long enough to bridge the gap between two steps; an idle server then sleeps.
constexpr auto kSpinTime = std::chrono::milliseconds(2);
constexpr int kSpinsBeforeYield = 64;

// Spins briefly, then offers the core to whoever else wants it. Says whether `done` came true.
template <class Done>
bool spin(Done done) {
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

Pool::Pool(int threads, int64_t* counter)
    : size_(threads), counter_(counter ? counter : &unwatched_), runs_(new Run[threads]) {
  for (int thread = 1; thread < threads; ++thread) {
    workers_.emplace_back(&Pool::serve, this, thread);
  }
}

Pool::~Pool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    ++job_;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

int Pool::Run::take(bool front) {
  uint64_t old = bounds.load(std::memory_order_relaxed);
  for (;;) {
    const uint32_t first = old >> 32, last = uint32_t(old);
    if (first >= last) return -1;
    if (bounds.compare_exchange_weak(old, front ? old + (uint64_t{1} << 32) : old - 1)) {
      return front ? first : last - 1;
    }
  }
}

void Pool::share(int tasks, const void* body, Call call) {
  body_ = body;
  call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  for (int thread = 0; thread < size_; ++thread) {
    const uint64_t first = uint64_t(tasks) * thread / size_;
    const uint64_t last = uint64_t(tasks) * (thread + 1) / size_;
    runs_[thread].bounds.store(first << 32 | last, std::memory_order_release);
  }
  ++job_;
  if (sleepers_ > 0) {
    const std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  drain(0);
  while (!spin([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
  }
}

void Pool::drain(int thread) {
  int finished = 0;
  for (int i = 0; i < size_; ++i) {
    // Holding a task keeps the job open, so the body is read only after taking one.
    for (int task; (task = runs_[(thread + i) % size_].take(i == 0)) >= 0; ++finished) {
      call_(body_, task, thread);
      if (thread == 0) tick();
    }
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void Pool::serve(int thread) {
  for (uint64_t seen = 0;;) {
    seen = await_job(seen);
    if (stopping_) return;
    drain(thread);
  }
}

uint64_t Pool::await_job(uint64_t seen) {
  const auto posted = [&] { return job_ != seen; };
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!spin(posted)) {
    if (std::chrono::steady_clock::now() < deadline) continue;
    std::unique_lock lock(mutex_);
    ++sleepers_;
    wake_.wait(lock, posted);
    --sleepers_;
  }
  return job_;
}

}  // namespace stoker
