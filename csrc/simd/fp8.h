// An FP8 cache is widened to bfloat16, which is exact, one segment at a time.
#pragma once

#include "../fp8_scale.h"
#include "vec.h"

namespace stoker {
namespace {

// 2 * kLanes values. Each is multiplied by the scale whose `bf16_offset` is in its lane.
INLINE Shorts widen_e4m3(const char* from, Shorts offsets = Shorts{}) {
  const auto lesser = [](Shorts a, Shorts b) INLINED { return a < b ? a : b; };
  const Shorts code = load_bytes_as_shorts(from), size = code & 0x7F;
  // A float's bits are linear in its value within a binade, and subnormals span three more.
  const Shorts subnormal = lesser((size << 6) + 0x3B00, (size << 5) + 0x3B80);
  Shorts bits = lesser((size << 4) + 0x3C00, lesser(subnormal, (size << 7) + 0x3A80));
  bits = ((bits + offsets) & (size != 0)) | ((size == 0x7F) & 0x7FC0);
  return bits | (code & -0x8000);
}

}  // namespace
}  // namespace stoker
