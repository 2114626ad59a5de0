// Measures read bandwidth and peak arithmetic on THREADS threads, and prints them as JSON.
// Build it with -march=native: the instructions are chosen at compile time.

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <thread>
#include <vector>

namespace {

// Enough independent sums to hide the latency of every pipe, and few enough to stay in registers.
#if defined(__AVX512BW__)
constexpr int kVectorBytes = 64, kSums = 24;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kSums = 12;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kSums = 24;
#else
constexpr int kVectorBytes = 16, kSums = 12;
#endif

#if defined(__x86_64__)
#define IN_REGISTER(value) asm volatile("" : "+v"(value))
#elif defined(__aarch64__)
#define IN_REGISTER(value) asm volatile("" : "+w"(value))
#else
#define IN_REGISTER(value) asm volatile("" : "+m"(value))
#endif

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Words = uint64_t __attribute__((vector_size(kVectorBytes)));
using Clock = std::chrono::steady_clock;

constexpr size_t kMiB = 1 << 20, kHugePage = 2 * kMiB;
constexpr int kRounds = 1 << 14, kTrials = 4;
constexpr double kTrialSeconds = 0.08;

template <class Job>
void run_on_threads(int threads, Job job) {
  std::vector<std::thread> pool;
  for (int thread = 0; thread < threads; ++thread) pool.emplace_back(job, thread);
  for (auto& thread : pool) thread.join();
}

// The rate at which all threads together do `work`, which returns how much it did.
// Noise only ever slows a trial, so the best one counts.
template <class Work>
double best_rate(int threads, Work work) {
  double best = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const auto start = Clock::now();
    const auto elapsed = [&] {
      return std::chrono::duration<double>(Clock::now() - start).count();
    };
    std::vector<double> done(threads);
    run_on_threads(threads, [&](int thread) {
      while (elapsed() < kTrialSeconds) done[thread] += work(thread);
    });
    best = std::max(best, std::accumulate(done.begin(), done.end(), 0.0) / elapsed());
  }
  return best;
}

// Reads memory as several streams, since one leaves too few cache lines in flight.
template <int kStreams>
double read_streams(const char* memory, size_t bytes) {
  // An odd number of lines, or the streams would all fall on the same cache sets.
  const size_t stream_bytes = (bytes / kStreams / 128 * 2 - 1) * 64;
  const size_t length = stream_bytes / kVectorBytes;
  const auto* words = reinterpret_cast<const Words*>(memory);
  Words sum = {};
  for (size_t i = 0; i < length; ++i) {
#pragma GCC unroll 8
    for (int stream = 0; stream < kStreams; ++stream) sum ^= words[stream * length + i];
  }
  IN_REGISTER(sum);
  return double(stream_bytes) * kStreams;
}

double bandwidth(int threads) {
  // Well past the caches, which grow with the number of cores.
  const size_t thread_bytes = std::max(64 * kMiB, 512 * kMiB / threads / kHugePage * kHugePage);
  char* memory = static_cast<char*>(std::aligned_alloc(kHugePage, thread_bytes * threads));
  if (!memory) {
    std::perror("Cannot allocate the buffer");
    std::exit(1);
  }
#ifdef MADV_HUGEPAGE
  madvise(memory, thread_bytes * threads, MADV_HUGEPAGE);
#endif
  // Pages that were never written would all be the one cached page of zeros.
  run_on_threads(threads,
                 [&](int thread) { std::memset(memory + thread * thread_bytes, 1, thread_bytes); });
  double best = 0;
  for (auto read : {read_streams<2>, read_streams<4>, read_streams<8>}) {
    const auto work = [&](int thread) {
      return read(memory + thread * thread_bytes, thread_bytes);
    };
    best = std::max(best, best_rate(threads, work));
  }
  std::free(memory);
  return best;
}

// Operations a second, when `step` multiplies and adds a vector of `element_bytes` numbers.
template <class Step>
double peak(int threads, int element_bytes, Step step) {
  return best_rate(threads, [=](int) {
    Floats a = Floats{} + 1.1f, b = Floats{} + 0.7f, sums[kSums] = {};
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 24
      for (Floats& sum : sums) {
        IN_REGISTER(a);  // Keeps the compiler from hoisting the multiplication.
        step(sum, a, b);
        IN_REGISTER(sum);
      }
    }
    return 2.0 * kRounds * kSums * kVectorBytes / element_bytes;
  });
}

#define INSTRUCTION(name)                                          \
  [](Floats& sum, Floats a, Floats b) {                            \
    asm volatile(name " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); \
  }

double float32_peak(int threads) {
#if defined(__FMA__)
  // Written out, because compilers split this in two when they tune for some processors.
  return peak(threads, 4, INSTRUCTION("vfmadd231ps"));
#else
  return peak(threads, 4, [](Floats& sum, Floats a, Floats b) { sum += a * b; });
#endif
}

double bfloat16_peak([[maybe_unused]] int threads, [[maybe_unused]] double float32) {
#if defined(__AVX512BF16__)
  return peak(threads, 2, INSTRUCTION("vdpbf16ps"));
#else
  return float32;
#endif
}

double int8_peak(int threads, [[maybe_unused]] double float32) {
#if defined(__AVX512VNNI__)
  return peak(threads, 1, INSTRUCTION("vpdpbusd"));
#elif defined(__AVXVNNI__)
  return peak(threads, 1, INSTRUCTION("%{vex%} vpdpbusd"));
#elif defined(__AVX2__)
  // The pipe's rate. A kernel must also widen and add the products, so it stays below this.
  return peak(threads, 1, INSTRUCTION("vpmaddubsw"));
#else
  // The rate of a plain dot product, or float32's if that is higher.
  const auto dot = [](int) {
    constexpr int kLength = 4096, kRepeats = 256;
    int8_t a[kLength] = {}, b[kLength] = {};
    for (int repeat = 0; repeat < kRepeats; ++repeat) {
      asm volatile("" : "+m"(a), "+m"(b));
      int32_t sum = 0;
      for (int i = 0; i < kLength; ++i) sum += a[i] * b[i];
      asm volatile("" : : "r"(sum));
    }
    return 2.0 * kLength * kRepeats;
  };
  return std::max(float32, best_rate(threads, dot));
#endif
}

}  // namespace

int main(int argc, char** argv) {
  const int threads = argc == 2 ? std::atoi(argv[1]) : 0;
  if (threads < 1) {
    std::fputs("usage: limits THREADS\n", stderr);
    return 2;
  }
  const double float32 = float32_peak(threads);
  std::printf("{\"bandwidth\": %.0f, \"float32\": %.0f, \"bfloat16\": %.0f, \"int8\": %.0f}\n",
              bandwidth(threads), float32, bfloat16_peak(threads, float32),
              int8_peak(threads, float32));
}
