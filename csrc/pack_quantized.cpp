// Repacks a pre-quantized checkpoint's qweight, scales and zero points into the layout that the
// kernels read. No value changes.
#include "matmul.h"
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

// Reorders a word's eight nibbles so that the first four are the low nibbles of its bytes, and the
// next four the high nibbles.
uint32_t interleave_nibbles(uint32_t word) {
  const auto swap = [&](uint32_t mask, int distance) {
    const uint32_t difference = (word ^ word >> distance) & mask;
    word ^= difference | difference << distance;
  };
  swap(0x0000FF00, 8);
  swap(0x00F000F0, 4);
  return word;
}

// The bit offset of input `i` within a packed word.
constexpr int shift_of(int i) { return i % 4 * 8 + i / 4 * 4; }

// Stores `word(output, i)` for the first `count` words of each output. It takes `Run` words of one
// output at a time, which suits a source whose rows are outputs.
template <int Run, class Word>
void write_words(const StoredQweight& qweight, const PackedMatrix& into, int count, Word word) {
  using T = decltype(word(0, 0));
  const int words_per_block = qweight_bytes(into.bits) / (kBlockN * sizeof(T));
  const int begin = qweight.first, end = begin + qweight.outputs;
  for (int start = begin, stop; start < end; start = stop) {
    stop = std::min(end, (start / kBlockN + 1) * kBlockN);
    char* n_block = n_block_at(into, start / kBlockN);
    for (int i = 0; i < count; i += Run) {
      T* to = reinterpret_cast<T*>(n_block + qweight_offset(into, i / words_per_block)) +
              i % words_per_block * kBlockN + start % kBlockN;
      const int run = std::min(Run, count - i);
      for (int at = 0; at < stop - start; ++at) {
        for (int j = 0; j < run; ++j) to[j * kBlockN + at] = word(start - begin + at, i + j);
      }
    }
  }
}

// `pack_qweight` for the `bytes` and `row_pairs` packings.
bool pack_bytes(const StoredQweight& qweight, const PackedMatrix& into) {
  const uint8_t* const data = qweight.data;
  const size_t stride = qweight.row_bytes, size = qweight.rows * stride;
  uint8_t largest = 0;
  if (into.spec.fp8) {
    write_words<16>(qweight, into, into.inputs / 2,
                    [=](int n, int i) { return read<uint16_t>(data + n * stride + 2 * i); });
    for (size_t i = 0; i < size; ++i) largest = std::max<uint8_t>(largest, data[i] & 0x7F);
    return largest < 0x7F;
  }
  if (into.bits == 8) {
    write_words<8>(qweight, into, into.inputs / 4,
                   [=](int n, int i) { return read(data + n * stride + 4 * i) ^ 0x80808080; });
    return true;
  }
  const int paired = qweight.packing == Packing::row_pairs;
  const uint32_t bias = into.spec.fp4 == Fp4::none ? 8 : 0;  // E2M1 codes are unsigned already.
  write_words<4>(qweight, into, into.inputs / 8, [=](int n, int i) {
    const uint64_t eight =
        read<uint64_t>(data + (n >> paired) * stride + 8 * i) >> 4 * (n & paired);
    return uint32_t((eight & kLowNibbles) | (eight >> 32 & kLowNibbles) << 4) ^ bias * 0x11111111;
  });
  for (size_t i = 0; !paired && i < size; ++i) largest = std::max<uint8_t>(largest, data[i] + bias);
  return largest < 16;
}

}  // namespace

bool pack_qweight(const StoredQweight& qweight, const PackedMatrix& into) {
  const uint8_t* const data = qweight.data;
  const size_t stride = qweight.row_bytes;
  const auto row_word = [=](int n, int i) { return read(data + n * stride + 4 * i); };
  const auto column_word = [=](int n, int i) { return row_word(i, n); };
  const auto interleaved = [](auto word) {
    return [=](int n, int i) { return interleave_nibbles(word(n, i)); };
  };
  const bool is_8bit = into.bits == 8;
  switch (qweight.packing) {
    case Packing::bytes:
    case Packing::row_pairs:
      return pack_bytes(qweight, into);
    case Packing::row_words:
      if (is_8bit) {
        write_words<8>(qweight, into, into.inputs / 4, row_word);
      } else {
        write_words<4>(qweight, into, into.inputs / 8, interleaved(row_word));
      }
      break;
    case Packing::column_words:
      if (is_8bit) {
        write_words<1>(qweight, into, qweight.rows, column_word);
      } else {
        write_words<1>(qweight, into, qweight.rows, interleaved(column_word));
      }
      break;
    case Packing::interleaved_words:
      write_words<1>(qweight, into, qweight.rows / 8, [=](int n, int i) {
        const int shift = n % 2 * 16 + n % 8 / 2 * 4;
        uint32_t word = 0;
        for (int k = 0; k < 8; ++k) {
          word |= (row_word(8 * i + k, n / 8) >> shift & 15) << shift_of(k);
        }
        return word;
      });
  }
  return true;
}

void pack_scales(const float* scales, const int8_t* zeros, int first, int count,
                 const PackedMatrix& into) {
  const QuantSpec spec = into.spec;
  const int num_groups = ceil_div(into.inputs, spec.group_size);
  dispatch_dtype(spec.scale_dtype, [&](auto type) {
    using S = Scalar<decltype(type)::value>;
    for (int row = first; row < first + count; ++row) {
      char* n_block = n_block_at(into, row / kBlockN);
      const int channel = row % kBlockN;
      const int scale_index = spec.panel_scales ? channel / kPanel : channel;
      for (int group = 0; group < num_groups; ++group) {
        char* header = n_block + header_offset(into, group);
        reinterpret_cast<typename S::Stored*>(header)[scale_index] = S::from_float(*scales++);
        if (zeros) header[scale_bytes(spec) + channel] = *zeros++;
      }
    }
  });
}

void pack_fp4_scales(const float* scales, const float* global_scales, int first, int count,
                     const PackedMatrix& into) {
  const bool is_nvfp4 = into.spec.fp4 == Fp4::nvfp4;
  const int per_block = fp4_groups(into.spec.fp4);
  const int num_groups = ceil_div(into.inputs, kQuantBlock / per_block);
  const size_t block_stride = header_offset(into, 1) - header_offset(into, 0);
  for (int row = first; row < first + count; ++row) {
    char* n_block = n_block_at(into, row / kBlockN);
    if (is_nvfp4) reinterpret_cast<float*>(n_block)[row % kBlockN] = *global_scales++;
    char* to = n_block + header_offset(into, 0) + row % kBlockN * per_block;
    for (int group = 0; group < num_groups; ++group, ++scales) {
      if (is_nvfp4) {
        to[group / 2 * block_stride + group % 2] = Scalar<Dtype::e4m3>::from_float(*scales);
      } else {
        to[group * block_stride] = bit_cast<uint32_t>(*scales) >> 23;
      }
    }
  }
}

void apply_act_order(const int32_t* perm, const PackedMatrix& m) {
  std::copy_n(perm, m.inputs, perm_of(m));
  const int bits = m.bits, inputs_per_word = 32 / bits, words = m.inputs / inputs_per_word;
  std::vector<uint32_t> original(size_t(words) * kBlockN);
  for (int n_block = m.first / kBlockN; n_block < ceil_div(m.last, kBlockN); ++n_block) {
    const auto words_at = [&, data = n_block_at(m, n_block)](int word) {
      return reinterpret_cast<uint32_t*>(data + qweight_offset(m, word / bits)) +
             word % bits * kBlockN;
    };
    for (int word = 0; word < words; ++word) {
      std::copy_n(words_at(word), kBlockN, &original[word * kBlockN]);
    }
    for (int word = 0; word < words; ++word) {
      uint32_t gathered[kBlockN] = {};
      for (int i = 0; i < inputs_per_word; ++i) {
        const int input = perm[word * inputs_per_word + i];
        const int shift = shift_of(input % inputs_per_word);
        const uint32_t* from = &original[input / inputs_per_word * kBlockN];
        for (int c = 0; c < kBlockN; ++c) {
          gathered[c] |= (from[c] >> shift & ((1u << bits) - 1)) << shift_of(i);
        }
      }
      std::copy_n(gathered, kBlockN, words_at(word));
    }
  }
}

void dequantize_groupwise_row(const PackedMatrix& m, int row, float* out) {
  const QuantSpec spec = m.spec;
  const char* n_block = n_block_at(m, row / kBlockN);
  const int channel = row % kBlockN, inputs_per_word = 32 / m.bits;
  for (int first = 0; first < m.inputs; first += kQuantBlock) {
    const char* header = n_block + header_offset(m, first / spec.group_size);
    const char* block = n_block + qweight_offset(m, first / kQuantBlock);
    float scale = 0;
    dispatch_dtype(spec.scale_dtype, [&](auto type) {
      using S = Scalar<decltype(type)::value>;
      const auto* scales = reinterpret_cast<const typename S::Stored*>(header);
      scale = S::to_float(scales[spec.panel_scales ? channel / kPanel : channel]);
    });
    const int zero =
        (1 << (m.bits - 1)) + (spec.has_zeros ? int8_t(header[scale_bytes(spec) + channel]) : 0);
    const auto q = [&](int i) -> float {
      if (spec.fp8) {
        return Scalar<Dtype::e4m3>::to_float(block[2 * (i / 2 * kBlockN + channel) + i % 2]);
      }
      const uint32_t word = read(block + 4 * (i / inputs_per_word * kBlockN + channel));
      return int(word >> shift_of(i % inputs_per_word) & ((1u << m.bits) - 1)) - zero;
    };
    for (int i = first; i < std::min(first + kQuantBlock, m.inputs); ++i) {
      out[spec.act_order ? perm_of(m)[i] : i] = scale * q(i - first);
    }
  }
}

void dequantize_fp4_row(const PackedMatrix& m, int row, float* out) {
  static constexpr float kValues[] = {0,     0.5f,  1,  1.5f,  2,  3,  4,  6,
                                      -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
  const bool is_nvfp4 = m.spec.fp4 == Fp4::nvfp4;
  const char* n_block = n_block_at(m, row / kBlockN);
  const int channel = row % kBlockN;
  const float global_scale = is_nvfp4 ? read<float>(n_block + 4 * channel) : 1;
  for (int first = 0; first < m.inputs; first += 8) {
    const int block = first / kQuantBlock, word = first % kQuantBlock / 8;
    const char* header = n_block + header_offset(m, block);
    const float scale = is_nvfp4 ? Scalar<Dtype::e4m3>::to_float(header[2 * channel + word / 2])
                                 : __builtin_ldexpf(1, uint8_t(header[channel]) - 127);
    const uint32_t codes = read(header + scale_bytes(m.spec) + 4 * (word * kBlockN + channel));
    for (int i = 0; i < 8; ++i) {
      out[first + i] = kValues[codes >> shift_of(i) & 15] * scale * global_scale;
    }
  }
}

}  // namespace stoker
