// All-reduce and all-gather among the ranks of one machine, through shared memory.
#pragma once

#include <atomic>

#include "cpu_context.h"

namespace stoker {

// The part of a rank's heartbeat that tells the supervisor which ranks it is waiting for.
struct WaitStatus {
  std::atomic<int64_t> wait_ticks, first_rank, count;
};

// One rank's handle on the shared memory. In each round, every rank fills its own buffer and then
// reads the others'.
class ShmCommunicator {
 public:
  // The shared memory that `size` ranks need.
  static size_t bytes(int size);

  // `first_rank` is the global rank of the group's first. Ranks that share cores must not `spin`.
  ShmCommunicator(char* memory, int first_rank, int size, int rank_in_group, bool spin,
                  WaitStatus* status);

  // Runs one round: `write` fills this rank's buffer, and the call returns once every rank has
  // filled its own.
  template <class Write>
  void exchange(int collective_index, Write write) {
    write(buffer(rank_in_group, round_ + 1));
    barrier(collective_index);
  }
  const float* buffer_of(int other) const { return buffer(other, round_); }

  static constexpr int kBufferFloats = 1 << 18;
  const int size, rank_in_group;

 private:
  struct RankSlot;

  float* buffer(int other, uint32_t round) const;
  void barrier(int collective_index);
  void wait_for(int other, bool forever);

  RankSlot* slots_;
  const int first_rank_;
  const bool spin_;
  WaitStatus* status_;
  uint32_t round_ = 0;
  int64_t stamp_ = 0;
};

// Sums in rank order. `collective_index` numbers the collectives of a step in the order that they
// run, so that ranks which disagree are detected.
void all_reduce(CpuContext& ctx, ShmCommunicator* comm, int collective_index, const float* x,
                size_t count, float* out);
// Concatenates the ranks' columns. Every rank but the last has the same number of them.
void all_gather(CpuContext& ctx, ShmCommunicator* comm, int collective_index, MatrixView x,
                MatrixView out);

}  // namespace stoker
