// An FP8 cache is widened to bfloat16, which is exact, one segment at a time.
#pragma once

#include "vec.h"

namespace stoker {
namespace {

// `count` is a multiple of two panels.
INLINE void widen_e4m3(const char* from, int count, char* to) {
  const auto lesser = [](Shorts a, Shorts b) INLINED { return a < b ? a : b; };
  for (int at = 0; at < count; at += 2 * kLanes) {
    const Shorts code = load_bytes_as_shorts(from + at), size = code & 0x7F;
    // A float's bits are linear in its value within a binade, and subnormals span three more.
    const Shorts subnormal = lesser((size << 6) + 0x3B00, (size << 5) + 0x3B80);
    Shorts bits = lesser((size << 4) + 0x3C00, lesser(subnormal, (size << 7) + 0x3A80));
    bits = (bits & (size != 0)) | ((size == 0x7F) & 0x7FC0);
    store(to + 2 * at, bits | (code & -0x8000));
  }
}

}  // namespace
}  // namespace stoker
