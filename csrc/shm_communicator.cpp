#include "shm_communicator.h"

#include <chrono>
#include <climits>
#include <stdexcept>
#include <string>
#include <thread>

#include "layer_kernels.h"

#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace stoker {
namespace {

using namespace std::chrono_literals;

// How long to spin before sleeping: more than the skew between ranks within a step, and than the
// driver's gap between steps.
constexpr auto kSpinTime = 2ms;
constexpr int kTaskFloats = 4096;  // Floats in one thread's task.
constexpr int kIndexBits = 20;

void futex_wait(std::atomic<uint32_t>& word, uint32_t value) {
#ifdef __linux__
  const timespec limit{0, 100'000'000};
  syscall(SYS_futex, &word, FUTEX_WAIT, value, &limit, nullptr, 0);
#else
  std::this_thread::sleep_for(50us);
#endif
}

void futex_wake(std::atomic<uint32_t>& word) {
#ifdef __linux__
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
#endif
}

template <class Body>
void for_each_chunk(CpuContext& ctx, int count, Body body) {
  ctx.for_each_row(ceil_div(count, kTaskFloats), kTaskFloats, [&](int i) {
    body(i * kTaskFloats, std::min(kTaskFloats, count - i * kTaskFloats));
  });
}

}  // namespace

// One rank's part of the shared memory. Two buffers suffice: no rank starts round n + 2 before
// every rank has finished reading round n.
struct ShmCommunicator::RankSlot {
  alignas(128) std::atomic<uint32_t> round;
  std::atomic<uint32_t> sleepers;
  int64_t stamps[2];
  alignas(128) float buffers[2][kBufferFloats];
};

size_t ShmCommunicator::bytes(int size) { return size * sizeof(RankSlot); }

ShmCommunicator::ShmCommunicator(char* memory, int first_rank, int size, int rank_in_group,
                                 bool spin, WaitStatus* status)
    : size(size),
      rank_in_group(rank_in_group),
      slots_(reinterpret_cast<RankSlot*>(memory)),
      first_rank_(first_rank),
      spin_(spin),
      status_(status) {}

float* ShmCommunicator::buffer(int other, uint32_t round) const {
  return slots_[other].buffers[round % 2];
}

void ShmCommunicator::barrier(int collective_index) {
  // A stamp is (pass, collective index), and only grows. So if two ranks disagree, the one with the
  // larger stamp has skipped a collective: it throws, and the other waits to be stopped.
  const int64_t pass = stamp_ >> kIndexBits, last = stamp_ - (pass << kIndexBits);
  stamp_ = (pass + (collective_index <= last ? 1 : 0)) << kIndexBits | collective_index;
  RankSlot& own = slots_[rank_in_group];
  own.stamps[++round_ % 2] = stamp_;
  own.round = round_;
  if (own.sleepers) futex_wake(own.round);
  for (int other = 0; other < size; ++other) wait_for(other, false);
  for (int other = 0; other < size; ++other) {
    if (slots_[other].stamps[round_ % 2] < stamp_) {
      throw std::runtime_error("it skipped a collective in which rank " +
                               std::to_string(first_rank_ + other) + " waits");
    }
  }
  for (int other = 0; other < size; ++other) {
    if (slots_[other].stamps[round_ % 2] > stamp_) wait_for(other, true);
  }
}

// Waits without a deadline: the supervisor sees which rank waits for which, and ends the wait.
void ShmCommunicator::wait_for(int other, bool forever) {
  RankSlot& peer = slots_[other];
  const auto done = [&] { return !forever && peer.round != round_ - 1; };
  if (done()) return;
  const auto until = std::chrono::steady_clock::now() + (spin_ ? kSpinTime : 0ms);
  do {
    std::this_thread::yield();
    if (done()) return;
  } while (std::chrono::steady_clock::now() < until);

  status_->first_rank = first_rank_ + other;
  status_->count = 1;
  ++peer.sleepers;
  for (; !done(); ++status_->wait_ticks) futex_wait(peer.round, forever ? +peer.round : round_ - 1);
  --peer.sleepers;
  status_->count = 0;
}

void all_reduce(CpuContext& ctx, ShmCommunicator* comm, int collective_index, const float* x,
                size_t count, float* out) {
  for (size_t done = 0; done < count; done += ShmCommunicator::kBufferFloats) {
    const int part = std::min<size_t>(ShmCommunicator::kBufferFloats, count - done);
    comm->exchange(collective_index, [&](float* buffer) {
      for_each_chunk(ctx, part, [&](int at, int n) { std::copy_n(x + done + at, n, buffer + at); });
    });
    for_each_chunk(ctx, part, [&](int at, int n) {
      float* sum = out + done + at;
      for (int other = 1; other < comm->size; ++other) {
        ctx.kernels.layers.add(other > 1 ? sum : comm->buffer_of(0) + at,
                               comm->buffer_of(other) + at, n, sum);
      }
    });
  }
}

void all_gather(CpuContext& ctx, ShmCommunicator* comm, int collective_index, MatrixView x,
                MatrixView out) {
  const int shard_width = ceil_div(out.width, comm->size);
  const int columns = std::min(shard_width, ShmCommunicator::kBufferFloats);
  const int rows_per_round = ShmCommunicator::kBufferFloats / columns;
  for (int column = 0; column < shard_width; column += columns) {
    const auto width = [&](int other) {
      return std::clamp(std::min(shard_width, out.width - other * shard_width) - column, 0,
                        columns);
    };
    for (int first_row = 0; first_row < x.rows; first_row += rows_per_round) {
      const int rows = std::min(rows_per_round, x.rows - first_row);
      comm->exchange(collective_index, [&](float* buffer) {
        ctx.for_each_row(rows, columns, [&](int row) {
          std::copy_n(x[first_row + row] + column, width(comm->rank_in_group),
                      buffer + row * columns);
        });
      });
      ctx.for_each_row(rows * comm->size, columns, [&](int i) {
        const int row = i / comm->size, other = i % comm->size;
        std::copy_n(comm->buffer_of(other) + row * columns, width(other),
                    out[first_row + row] + other * shard_width + column);
      });
    }
  }
}

}  // namespace stoker
