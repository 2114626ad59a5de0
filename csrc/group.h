// Sums and gathers among the ranks of one machine, through memory that they share.
#pragma once

#include <atomic>

#include "cpu.h"

namespace stoker {

// What a rank that waits shows its supervisor.
struct Waiting {
  std::atomic<int64_t> patience, first, count;
};

class Group {
 public:
  static size_t bytes(int size);

  // `first` is the number of the group's first rank. Ranks that share cores must not spin.
  Group(char* memory, int first, int size, int member, bool spin, Waiting* waiting);

  // Shows everyone the floats that `write` puts in a slot, and waits for theirs.
  template <class Write>
  void exchange(int site, Write write) {
    write(slot(member, turn_ + 1));
    meet(site);
  }
  const float* from(int other) const { return slot(other, turn_); }

  static constexpr int kSlotFloats = 1 << 18;
  const int size, member;

 private:
  struct Seat;

  float* slot(int other, uint32_t turn) const;
  void meet(int site);
  void await(int other, bool for_ever);

  Seat* seats_;
  const int first_;
  const bool spin_;
  Waiting* waiting_;
  uint32_t turn_ = 0;
  int64_t stamp_ = 0;
};

// `site` numbers the places in a step where ranks meet, in the order that they come.
void group_sum(Cpu& cpu, Group* group, int site, const float* x, size_t count, float* out);
// Each rank's columns lie side by side. All but the last have the same number.
void group_gather(Cpu& cpu, Group* group, int site, Rows x, Rows out);

}  // namespace stoker
