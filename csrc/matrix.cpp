#include "matrix.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "support.h"

namespace forerun {
namespace {

// A matmul runs in slabs of inputs, so that a slab's prepared rows, the group in use and the group
// being prefetched fit a second-level cache together. Sums resume exactly from slab to slab.
size_t slab_bytes([[maybe_unused]] int rows) {
  constexpr long kMost = 256 << 10;
#ifdef _SC_LEVEL2_CACHE_SIZE
  // A few rows read each weight once, so the cache's size is nothing to them.
  static const long cache = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (rows > 6 && cache > 0) return std::clamp(cache / 4, kMost / 2, kMost);
#endif
  return kMost;
}

float from_f32(float x) { return x; }
float from_bf16(uint16_t x) { return std::bit_cast<float>(uint32_t{x} << 16); }

float from_f16(uint16_t x) {
  const uint32_t magnitude = x & 0x7fff;
  uint32_t bits = (magnitude << 13) + (112u << 23);
  if (magnitude >= 0x7c00) bits |= 0x7f800000;
  if (magnitude < 0x400) bits = std::bit_cast<uint32_t>(float(magnitude) * 0x1p-24f);
  return std::bit_cast<float>(bits | uint32_t(x & 0x8000) << 16);
}

// By squares of 4, which every processor has shuffles for.
void transpose(const float (&rows)[kPanel][kBlock], float* columns) {
  using Four = float __attribute__((vector_size(16), aligned(4), may_alias));
  for (int lane = 0; lane < kPanel; lane += 4) {
    for (int k = 0; k < kBlock; k += 4) {
      const auto row = [&](int i) { return *reinterpret_cast<const Four*>(&rows[lane + i][k]); };
      const Four a = row(0), b = row(1), c = row(2), d = row(3);
      const Four ab0 = {a[0], b[0], a[1], b[1]}, ab1 = {a[2], b[2], a[3], b[3]};
      const Four cd0 = {c[0], d[0], c[1], d[1]}, cd1 = {c[2], d[2], c[3], d[3]};
      Four* out = reinterpret_cast<Four*>(columns + k * kPanel + lane);
      out[0] = Four{ab0[0], ab0[1], cd0[0], cd0[1]};
      out[kPanel / 4] = Four{ab0[2], ab0[3], cd0[2], cd0[3]};
      out[2 * kPanel / 4] = Four{ab1[0], ab1[1], cd1[0], cd1[1]};
      out[3 * kPanel / 4] = Four{ab1[2], ab1[3], cd1[2], cd1[3]};
    }
  }
}

// Copies one block out of the source as [input][output], with zeros past its edges.
template <class Element, float (*convert)(Element)>
void gather(const Source& source, int output, int input, float* values) {
  const int outputs = std::min(kPanel, source.outputs - output);
  const int inputs = std::min(kBlock, source.inputs - input);
  const Element* corner = static_cast<const Element*>(source.data) + output * source.output_stride +
                          input * source.input_stride;
  if (outputs == kPanel && inputs == kBlock && source.input_stride == 1) {
    // The usual case, with fixed bounds so that the compiler vectorises it.
    float rows[kPanel][kBlock];
    for (int lane = 0; lane < kPanel; ++lane) {
      for (int k = 0; k < kBlock; ++k)
        rows[lane][k] = convert(corner[lane * source.output_stride + k]);
    }
    transpose(rows, values);
    return;
  }
  std::fill_n(values, kBlock * kPanel, 0.0f);
  for (int k = 0; k < inputs; ++k) {
    for (int lane = 0; lane < outputs; ++lane) {
      values[k * kPanel + lane] =
          convert(corner[lane * source.output_stride + k * source.input_stride]);
    }
  }
}

}  // namespace

Matrix::Matrix(const Kernels& kernels, Format format, int outputs, int inputs)
    : kernels_(kernels.formats[int(format)]),
      format_(format),
      outputs_(checked_dimension(outputs)),
      inputs_(checked_dimension(inputs)),
      blocks_(divide_up(inputs, kernels_.block_length)),
      panel_bytes_(blocks_ * kernels_.block_bytes),
      data_(Buffer::lasting(round_up(outputs, kGroup) / kPanel * panel_bytes_)) {}

bool Matrix::fill(int first, const Source& source) {
  require(first >= 0 && first % kPanel == 0 && source.outputs >= 0 &&
              source.outputs <= outputs_ - first && source.inputs == inputs_,
          "the weights do not fit the matrix");
  require(kernels_.pack, "weights are not rounded to a block type");
  require(source.format <= Format::bf16, "weights are read from f32, f16 or bf16");
  const auto gather_block = source.format == Format::f32   ? gather<float, from_f32>
                            : source.format == Format::f16 ? gather<uint16_t, from_f16>
                                                           : gather<uint16_t, from_bf16>;
  FloatMode mode;
  alignas(64) float values[kBlock * kPanel];
  for (int output = 0; output < source.outputs; output += kPanel) {
    for (int index = 0; index < blocks_; ++index) {
      gather_block(source, output, index * kBlock, values);
      if (!kernels_.pack(values, block((first + output) / kPanel, index))) return false;
    }
  }
  return true;
}

void Matrix::fill_blocks(int first, int outputs, std::span<const uint8_t> stored) {
  require(kernels_.repack, "the matrix does not hold blocks");
  const size_t block_bytes = kBlockTypes[int(format_) - int(Format::first_block_type)].bytes;
  const size_t row_bytes = blocks_ * block_bytes;
  require(first >= 0 && first % kPanel == 0 && outputs >= 0 && outputs <= outputs_ - first &&
              inputs_ % kernels_.block_length == 0 && stored.size() == outputs * row_bytes,
          "the weights do not fit the matrix");
  static constexpr uint8_t kZeros[kLongestBlock] = {};  // a scale of 0 in every type
  for (int output = 0; output < outputs; output += kPanel) {
    for (int index = 0; index < blocks_; ++index) {
      const uint8_t* lanes[kPanel];
      for (int lane = 0; lane < kPanel; ++lane) {
        const size_t at = (output + lane) * row_bytes + index * block_bytes;
        lanes[lane] = output + lane < outputs ? &stored[at] : kZeros;
      }
      kernels_.repack(lanes, block((first + output) / kPanel, index));
    }
  }
}

void Matrix::read(int output, float* values) const {
  const int length = kernels_.block_length;
  for (int index = 0; index < blocks_; ++index) {
    float part[kLongestBlock];
    kernels_.unpack(block(output / kPanel, index), output % kPanel, part);
    std::copy_n(part, std::min(length, inputs_ - index * length), values + index * length);
  }
}

void Matrix::multiply(Rows in, Rows out, int rows, Buffer& scratch, ThreadPool& pool) const {
  const size_t block_stride = rows * kernels_.input_bytes;
  scratch.reserve(blocks_ * block_stride);
  const auto prepare = [&](int row, int) {
    kernels_.prepare(in[row], inputs_, scratch.data() + row * kernels_.input_bytes, block_stride);
  };
  if (int64_t{rows} * inputs_ >= kParallelValues) {
    pool.run(rows, prepare);
  } else {
    for (int row = 0; row < rows; ++row) prepare(row, 0);
  }

  const size_t fitting =
      slab_bytes(rows) / std::max(block_stride, kGroupPanels * kernels_.block_bytes);
  const int slabs =
      divide_up(blocks_, std::max(int(fitting), kLongestBlock / kernels_.block_length));
  const int groups = divide_up(outputs_, kGroup);
  for (int slab = 0; slab < slabs; ++slab) {
    const int begin = int(int64_t{blocks_} * slab / slabs);
    const int end = int(int64_t{blocks_} * (slab + 1) / slabs);
    pool.run(groups, [&](int group, int) {
      const int next = std::min(group + 1, groups - 1);
      kernels_.multiply({block(group * kGroupPanels, begin), block(next * kGroupPanels, begin),
                         panel_bytes_, scratch.data() + begin * block_stride, end - begin, rows,
                         out.data + group * kGroup, out.stride, slab > 0});
    });
  }
}

}  // namespace forerun
