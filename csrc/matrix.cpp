#include "matrix.h"

#ifdef __linux__
#include <unistd.h>
#endif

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
      stream_bytes_(kernels_.block_bytes * blocks_ * divide_up(outputs, kGroup)),
      data_(Buffer::lasting(group_panels() * stream_bytes_)) {}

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
      for (int lane = 0; lane < kPanel; lane += kernels_.panel) {
        if (!kernels_.pack(values + lane, block(first + output + lane, index))) return false;
      }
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
  for (int output = 0; output < outputs; output += kernels_.panel) {
    for (int index = 0; index < blocks_; ++index) {
      const uint8_t* lanes[kPanel];
      for (int lane = 0; lane < kernels_.panel; ++lane) {
        const size_t at = (output + lane) * row_bytes + index * block_bytes;
        lanes[lane] = output + lane < outputs ? &stored[at] : kZeros;
      }
      kernels_.repack(lanes, block(first + output, index));
    }
  }
}

void Matrix::read(int output, float* values) const {
  const int length = kernels_.block_length;
  for (int index = 0; index < blocks_; ++index) {
    float part[kLongestBlock];
    kernels_.unpack(block(output, index), output % kernels_.panel, part);
    std::copy_n(part, std::min(length, inputs_ - index * length), values + index * length);
  }
}

size_t Matrix::prepared_bytes(int rows) const {
  return (size_t(blocks_) * rows + kSpareRows) * kernels_.input_bytes;
}

void Matrix::prepare(const float* values, int first, int end, int row, int rows,
                     uint8_t* prepared) const {
  const size_t before = first * kernels_.input_bytes / kernels_.block_length * rows;
  kernels_.prepare(values, end - first, prepared + before, row, rows);
}

int Matrix::slabs(int rows) const {
  const size_t block_bytes = std::max(rows * kernels_.input_bytes, group_block_bytes());
  const int fitting = int(slab_bytes(rows) / block_bytes);
  return divide_up(blocks_, std::max(fitting, kLongestBlock / kernels_.block_length));
}

int Matrix::item_groups(int groups, int threads, bool share_rows) const {
  constexpr size_t kLeastBytes = 32 << 10;  // with less, taking the item is a part of its time
  const size_t group_bytes = group_block_bytes() * blocks_;
  const int wanted = share_rows ? kMostItemGroups : int(divide_up(kLeastBytes, group_bytes));
  return std::clamp(groups / (8 * threads), 1, std::min(wanted, kMostItemGroups));
}

Partition Matrix::partition(int rows, int threads) const {
  const int groups = divide_up(outputs_, kGroup);
  const int row_parts = threads > 1 ? divide_up(2 * threads, groups) : 1;
  const int own_rows = std::min(rows, round_up(divide_up(rows, row_parts), kManyRows));
  // A slab of many rows comes from far away, so several groups should use it.
  const bool shares = own_rows >= kManyRows && slabs(own_rows) > 1;
  const int own_groups = item_groups(groups, threads, shares);
  return {rows, own_rows, own_groups, slabs(own_rows),
          divide_up(groups, own_groups) * divide_up(rows, own_rows)};
}

void Matrix::multiply(const Partition& cut, int item, const uint8_t* prepared, Rows out) const {
  const int groups = divide_up(outputs_, kGroup), across = divide_up(groups, cut.groups_per_item);
  const int first = item % across * cut.groups_per_item, row = item / across * cut.rows_per_item;
  const int end = std::min(first + cut.groups_per_item, groups);
  multiply({row, std::min(cut.rows_per_item, cut.rows - row), first, end, cut.slabs,
            group(end % groups)},
           prepared, cut.rows, {out[row] + first * kGroup, out.stride});
}

void Matrix::multiply(const Piece& piece, const uint8_t* prepared, int rows, Rows out) const {
  const int first = piece.first_group, end = piece.end_group, count = piece.slabs;
  const size_t stride = rows * kernels_.input_bytes;
  const auto start_of = [&](int slab) { return int(int64_t{blocks_} * slab / count); };
  const auto weights = [&](int group, int at) { return block(group * kGroup, at); };
  for (int slab = 0; slab < count; ++slab) {
    const int begin = start_of(slab), stop = start_of(slab + 1);
    const uint8_t* after = stop < blocks_ ? weights(first, stop) : piece.next;
    for (int group = first; group < end; ++group) {
      kernels_.multiply({weights(group, begin), group + 1 < end ? weights(group + 1, begin) : after,
                         stream_bytes_, prepared + begin * stride, rows, stop - begin,
                         piece.first_row, piece.rows, out.data + (group - first) * kGroup,
                         out.stride, slab > 0});
    }
  }
}

}  // namespace forerun
