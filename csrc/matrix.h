// A weight matrix, packed in the order that the kernels read it.
#pragma once

#include <span>

#include "buffer.h"
#include "kernels/api.h"

namespace forerun {

// Rows of floats, `stride` floats apart.
struct Rows {
  float* data;
  size_t stride;

  float* operator[](int row) const { return data + row * stride; }
};

// Checkpoint values as [output][input], in f32, f16 or bf16. Strides count elements.
struct Source {
  const void* data;
  Format format;
  int outputs;
  int inputs;
  ptrdiff_t output_stride;
  ptrdiff_t input_stride;
};

// Threads share a narrow matrix's rows in multiples of this, since each part reads the weights
// again. From this many on, an item has several groups, which find its rows in the cache.
constexpr int kManyRows = 16;
constexpr int kMostItemGroups = 8;

// Some rows of a product, for some groups of outputs.
struct Piece {
  int first_row, rows;
  int first_group, end_group;
  int slabs;            // runs of inputs, which it goes through in turn
  const uint8_t* next;  // the weights that the thread will probably read afterwards
};

// How a product is cut into pieces, one for each item.
struct Partition {
  int rows;
  int rows_per_item, groups_per_item;
  int slabs;
  int items;
};

class Matrix {
 public:
  Matrix(const Kernels& kernels, Format format, int outputs, int inputs);

  int outputs() const { return outputs_; }
  int inputs() const { return inputs_; }
  size_t bytes() const { return data_.size(); }
  Format format() const { return format_; }
  const uint8_t* group(int index) const { return block(index * kGroup, 0); }

  // Packs the outputs from `first`, a multiple of kPanel, on. Threads may fill separate panels.
  // False if the format cannot hold the values, which only happens to compressed_bf16.
  [[nodiscard]] bool fill(int first, const Source& source);

  // The same for a BlockType, from the stored blocks of `outputs` whole outputs.
  void fill_blocks(int first, int outputs, std::span<const uint8_t> stored);

  // One output's weights: an embedding lookup.
  void read(int output, float* values) const;

  // A product takes two steps. Each row of inputs is prepared in the form that the format
  // multiplies, and then each item is computed. Within a step, any thread may take any part.
  size_t prepared_bytes(int rows) const;
  // `values` holds the inputs from `first` up to `end`, which are at the edges of blocks of 32.
  void prepare(const float* values, int first, int end, int row, int rows, uint8_t* prepared) const;
  int slabs(int rows) const;
  // How many groups an item should have, out of `groups`, if they share many rows or only a few.
  int item_groups(int groups, int threads, bool share_rows) const;
  Partition partition(int rows, int threads) const;
  // `out` needs room for the outputs rounded up to kGroup.
  void multiply(const Partition&, int item, const uint8_t* prepared, Rows out) const;
  // `rows` were prepared, and `out` starts at the piece's first row and group.
  void multiply(const Piece&, const uint8_t* prepared, int rows, Rows out) const;

 private:
  int group_panels() const { return kGroup / kernels_.panel; }
  size_t group_block_bytes() const { return group_panels() * kernels_.block_bytes; }

  // The first panels of all groups lie in a row, then the second ones, and so on. A thread thus
  // reads long streams, however short a panel is, and the processor's prefetchers can follow them.
  uint8_t* block(int output, int index) const {
    const size_t blocks_before = size_t(output / kGroup) * blocks_ + index;
    return data_.data() + output % kGroup / kernels_.panel * stream_bytes_ +
           blocks_before * kernels_.block_bytes;
  }

  const FormatKernels& kernels_;
  Format format_;
  int outputs_;
  int inputs_;
  int blocks_;
  size_t stream_bytes_;
  Buffer data_;
};

}  // namespace forerun
