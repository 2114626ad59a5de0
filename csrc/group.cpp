#include "group.h"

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

// Longer than ranks differ by within a step, and than the leader takes between steps.
constexpr auto kSpin = 2ms;
constexpr int kPiece = 4096;  // Floats for one thread.
constexpr int kSiteBits = 20;

void sleep_on(std::atomic<uint32_t>& word, uint32_t value) {
#ifdef __linux__
  const timespec limit{0, 100'000'000};
  syscall(SYS_futex, &word, FUTEX_WAIT, value, &limit, nullptr, 0);
#else
  std::this_thread::sleep_for(50us);
#endif
}

void wake(std::atomic<uint32_t>& word) {
#ifdef __linux__
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
#endif
}

template <class Body>
void each_piece(Cpu& cpu, int count, Body body) {
  cpu.each_row(ceil_div(count, kPiece), kPiece,
               [&](int i) { body(i * kPiece, std::min(kPiece, count - i * kPiece)); });
}

}  // namespace

// Two slots suffice: nobody starts a turn before everybody has finished reading the last but one.
struct Group::Seat {
  alignas(128) std::atomic<uint32_t> turn;
  std::atomic<uint32_t> sleepers;
  int64_t stamps[2];
  alignas(128) float slots[2][kSlotFloats];
};

size_t Group::bytes(int size) { return size * sizeof(Seat); }

Group::Group(char* memory, int first, int size, int member, bool spin, Waiting* waiting)
    : size(size),
      member(member),
      seats_(reinterpret_cast<Seat*>(memory)),
      first_(first),
      spin_(spin),
      waiting_(waiting) {}

float* Group::slot(int other, uint32_t turn) const { return seats_[other].slots[turn % 2]; }

void Group::meet(int site) {
  // A stamp only grows, so of two ranks that disagree, the later has skipped something.
  const int64_t lap = stamp_ >> kSiteBits, last = stamp_ - (lap << kSiteBits);
  stamp_ = (lap + (site <= last)) << kSiteBits | site;
  Seat& own = seats_[member];
  own.stamps[++turn_ % 2] = stamp_;
  own.turn = turn_;
  if (own.sleepers) wake(own.turn);
  for (int other = 0; other < size; ++other) await(other, false);
  for (int other = 0; other < size; ++other) {
    if (seats_[other].stamps[turn_ % 2] < stamp_) {
      throw std::runtime_error("it skipped a collective in which rank " +
                               std::to_string(first_ + other) + " waits");
    }
  }
  for (int other = 0; other < size; ++other) {
    if (seats_[other].stamps[turn_ % 2] > stamp_) await(other, true);
  }
}

// There is no deadline here: the supervisor sees who waits for whom, and ends the wait.
void Group::await(int other, bool for_ever) {
  Seat& seat = seats_[other];
  const auto done = [&] { return !for_ever && seat.turn != turn_ - 1; };
  if (done()) return;
  const auto until = std::chrono::steady_clock::now() + (spin_ ? kSpin : 0ms);
  do {
    std::this_thread::yield();
    if (done()) return;
  } while (std::chrono::steady_clock::now() < until);

  waiting_->first = first_ + other;
  waiting_->count = 1;
  ++seat.sleepers;
  for (; !done(); ++waiting_->patience) sleep_on(seat.turn, for_ever ? +seat.turn : turn_ - 1);
  --seat.sleepers;
  waiting_->count = 0;
}

void group_sum(Cpu& cpu, Group* group, int site, const float* x, size_t count, float* out) {
  for (size_t done = 0; done < count; done += Group::kSlotFloats) {
    const int part = std::min<size_t>(Group::kSlotFloats, count - done);
    group->exchange(site, [&](float* slot) {
      each_piece(cpu, part, [&](int at, int n) { std::copy_n(x + done + at, n, slot + at); });
    });
    each_piece(cpu, part, [&](int at, int n) {
      float* sum = out + done + at;
      for (int other = 1; other < group->size; ++other) {
        cpu.kernels.layers.add(other > 1 ? sum : group->from(0) + at, group->from(other) + at, n,
                               sum);
      }
    });
  }
}

void group_gather(Cpu& cpu, Group* group, int site, Rows x, Rows out) {
  const int each = ceil_div(out.width, group->size);
  const int columns = std::min(each, Group::kSlotFloats), step = Group::kSlotFloats / columns;
  for (int column = 0; column < each; column += columns) {
    const auto width = [&](int other) {
      return std::clamp(std::min(each, out.width - other * each) - column, 0, columns);
    };
    for (int first = 0; first < x.count; first += step) {
      const int rows = std::min(step, x.count - first);
      group->exchange(site, [&](float* slot) {
        cpu.each_row(rows, columns, [&](int row) {
          std::copy_n(x[first + row] + column, width(group->member), slot + row * columns);
        });
      });
      cpu.each_row(rows * group->size, columns, [&](int i) {
        const int row = i / group->size, other = i % group->size;
        std::copy_n(group->from(other) + row * columns, width(other),
                    out[first + row] + other * each + column);
      });
    }
  }
}

}  // namespace stoker
