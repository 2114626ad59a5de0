// Moving a quantized checkpoint's levels and scales into a coded matrix, with no change of value.
#include "matrices.h"
#include "scalar.h"

namespace stoker {
namespace {

constexpr uint32_t kLowNibbles = 0x0F0F0F0F;

template <class T = uint32_t>
T read(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

// From eight nibbles in order, to four low ones and then four high ones.
uint32_t deal_nibbles(uint32_t word) {
  const auto swap = [&](uint32_t mask, int distance) {
    const uint32_t difference = (word ^ word >> distance) & mask;
    word ^= difference | difference << distance;
  };
  swap(0x0000FF00, 8);
  swap(0x00F000F0, 4);
  return word;
}

// Where input `i` lies in an integer word.
constexpr int shift_of(int i) { return i % 4 * 8 + i / 4 * 4; }

// Stores `word(output, i)` for the first `count` words of each output. Taking `Run` words of one
// output at a time suits a source whose rows are outputs.
template <int Run, class Word>
void write_words(const Levels& levels, const Matrix& into, int count, Word word) {
  using T = decltype(word(0, 0));
  const int in_block = level_bytes(into.bits) / (kGroup * sizeof(T));
  const int begin = levels.first, end = begin + levels.outputs;
  for (int start = begin, stop; start < end; start = stop) {
    stop = std::min(end, (start / kGroup + 1) * kGroup);
    char* group = group_at(into, start / kGroup);
    for (int i = 0; i < count; i += Run) {
      T* to = reinterpret_cast<T*>(group + levels_offset(into, i / in_block)) +
              i % in_block * kGroup + start % kGroup;
      const int run = std::min(Run, count - i);
      for (int at = 0; at < stop - start; ++at) {
        for (int j = 0; j < run; ++j) to[j * kGroup + at] = word(start - begin + at, i + j);
      }
    }
  }
}

bool pack_bytes(const Levels& levels, const Matrix& into) {
  const uint8_t* const data = levels.data;
  const size_t stride = levels.row_bytes, size = levels.rows * stride;
  uint8_t top = 0;
  if (into.coding.fp8) {
    write_words<16>(levels, into, into.inputs / 2,
                    [=](int n, int i) { return read<uint16_t>(data + n * stride + 2 * i); });
    for (size_t i = 0; i < size; ++i) top = std::max<uint8_t>(top, data[i] & 0x7F);
    return top < 0x7F;
  }
  if (into.bits == 8) {
    write_words<8>(levels, into, into.inputs / 4,
                   [=](int n, int i) { return read(data + n * stride + 4 * i) ^ 0x80808080; });
    return true;
  }
  const int paired = levels.packing == Packing::row_pairs;
  write_words<4>(levels, into, into.inputs / 8, [=](int n, int i) {
    const uint64_t eight =
        read<uint64_t>(data + (n >> paired) * stride + 8 * i) >> 4 * (n & paired);
    return uint32_t((eight & kLowNibbles) | (eight >> 32 & kLowNibbles) << 4) ^ 0x88888888;
  });
  for (size_t i = 0; !paired && i < size; ++i) top = std::max<uint8_t>(top, data[i] + 8);
  return top < 16;
}

}  // namespace

bool pack_levels(const Levels& levels, const Matrix& into) {
  const uint8_t* const data = levels.data;
  const size_t stride = levels.row_bytes;
  const auto in_row = [=](int n, int i) { return read(data + n * stride + 4 * i); };
  const auto in_column = [=](int n, int i) { return in_row(i, n); };
  const auto dealt = [](auto word) {
    return [=](int n, int i) { return deal_nibbles(word(n, i)); };
  };
  const bool wide = into.bits == 8;
  switch (levels.packing) {
    case Packing::bytes:
    case Packing::row_pairs:
      return pack_bytes(levels, into);
    case Packing::row_words:
      wide ? write_words<8>(levels, into, into.inputs / 4, in_row)
           : write_words<4>(levels, into, into.inputs / 8, dealt(in_row));
      break;
    case Packing::column_words:
      wide ? write_words<1>(levels, into, levels.rows, in_column)
           : write_words<1>(levels, into, levels.rows, dealt(in_column));
      break;
    case Packing::interleaved_words:
      write_words<1>(levels, into, levels.rows / 8, [=](int n, int i) {
        const int shift = n % 2 * 16 + n % 8 / 2 * 4;
        uint32_t word = 0;
        for (int k = 0; k < 8; ++k) word |= (in_row(8 * i + k, n / 8) >> shift & 15) << shift_of(k);
        return word;
      });
  }
  return true;
}

void pack_scales(const float* scales, const int8_t* zeros, int first, int count,
                 const Matrix& into) {
  const Coding coding = into.coding;
  const int spans = ceil_div(into.inputs, coding.span);
  with_dtype(coding.scales, [&](auto type) {
    using S = Scalar<decltype(type)::value>;
    for (int row = first; row < first + count; ++row) {
      char* group = group_at(into, row / kGroup);
      const int channel = row % kGroup, place = coding.shared ? channel / kPanel : channel;
      for (int span = 0; span < spans; ++span) {
        char* head = group + head_offset(into, span);
        reinterpret_cast<typename S::Stored*>(head)[place] = S::narrow(*scales++);
        if (zeros) head[scale_bytes(coding) + channel] = *zeros++;
      }
    }
  });
}

void reorder(const int32_t* order, const Matrix& m) {
  std::copy_n(order, m.inputs, order_of(m));
  const int bits = m.bits, in_word = 32 / bits, words = m.inputs / in_word;
  std::vector<uint32_t> old(size_t(words) * kGroup);
  for (int group = m.first / kGroup; group < ceil_div(m.last, kGroup); ++group) {
    const auto words_at = [&, data = group_at(m, group)](int word) {
      return reinterpret_cast<uint32_t*>(data + levels_offset(m, word / bits)) +
             word % bits * kGroup;
    };
    for (int word = 0; word < words; ++word)
      std::copy_n(words_at(word), kGroup, &old[word * kGroup]);
    for (int word = 0; word < words; ++word) {
      uint32_t gathered[kGroup] = {};
      for (int i = 0; i < in_word; ++i) {
        const int input = order[word * in_word + i], shift = shift_of(input % in_word);
        const uint32_t* from = &old[input / in_word * kGroup];
        for (int c = 0; c < kGroup; ++c) {
          gathered[c] |= (from[c] >> shift & ((1u << bits) - 1)) << shift_of(i);
        }
      }
      std::copy_n(gathered, kGroup, words_at(word));
    }
  }
}

void decode_row(const Matrix& m, int row, float* out) {
  const Coding coding = m.coding;
  const char* group = group_at(m, row / kGroup);
  const int channel = row % kGroup, in_word = 32 / m.bits;
  for (int first = 0; first < m.inputs; first += kBlock) {
    const char* head = group + head_offset(m, first / coding.span);
    const char* block = group + levels_offset(m, first / kBlock);
    float scale = 0;
    with_dtype(coding.scales, [&](auto type) {
      using S = Scalar<decltype(type)::value>;
      const auto* scales = reinterpret_cast<const typename S::Stored*>(head);
      scale = S::widen(scales[coding.shared ? channel / kPanel : channel]);
    });
    const int zero =
        (1 << (m.bits - 1)) + (coding.zeros ? int8_t(head[scale_bytes(coding) + channel]) : 0);
    const auto level = [&](int i) -> float {
      if (coding.fp8)
        return Scalar<Dtype::e4m3>::widen(block[2 * (i / 2 * kGroup + channel) + i % 2]);
      const uint32_t word = read(block + 4 * (i / in_word * kGroup + channel));
      return int(word >> shift_of(i % in_word) & ((1u << m.bits) - 1)) - zero;
    };
    for (int i = first; i < std::min(first + kBlock, m.inputs); ++i) {
      out[coding.ordered ? order_of(m)[i] : i] = scale * level(i - first);
    }
  }
}

}  // namespace stoker
