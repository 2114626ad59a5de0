// Converts an FP8 cache to bfloat16, which is exact. Attention does so one KV segment at a time.
#pragma once

#include "../fp8_scale.h"
#include "vec.h"

namespace stoker {
namespace {

// Converts 2 * kLanes e4m3 values to bfloat16, each times the scale whose `bf16_offset` is in its
// lane of `offsets`.
INLINE Shorts widen_e4m3(const char* from, Shorts offsets = Shorts{}) {
  const auto minimum = [](Shorts a, Shorts b) INLINE_LAMBDA { return a < b ? a : b; };
  const Shorts code = load_bytes_as_shorts(from), magnitude = code & 0x7F;
  // A float's bits are linear in its value within a binade, and subnormals span three more.
  const Shorts subnormal = minimum((magnitude << 6) + 0x3B00, (magnitude << 5) + 0x3B80);
  Shorts bits = minimum((magnitude << 4) + 0x3C00, minimum(subnormal, (magnitude << 7) + 0x3A80));
  bits = ((bits + offsets) & (magnitude != 0)) | ((magnitude == 0x7F) & 0x7FC0);
  return bits | (code & -0x8000);
}

}  // namespace
}  // namespace stoker
