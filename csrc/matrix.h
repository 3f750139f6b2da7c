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

// How a product is cut into items, each some rows of some groups of outputs.
struct Partition {
  int rows;
  int rows_per_item, groups_per_item;
  int slabs;  // runs of inputs, which an item goes through in turn
  int items;
};

class Matrix {
 public:
  Matrix(const Kernels& kernels, Format format, int outputs, int inputs);

  int outputs() const { return outputs_; }
  int inputs() const { return inputs_; }
  size_t bytes() const { return data_.size(); }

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
  void prepare(const float* values, int row, int rows, uint8_t* prepared) const;
  Partition partition(int rows, int threads) const;
  // `out` needs room for the outputs rounded up to kGroup.
  void multiply(const Partition&, int item, const uint8_t* prepared, Rows out) const;

 private:
  uint8_t* block(int panel, int index) const {
    return data_.data() + panel * panel_bytes_ + index * kernels_.block_bytes;
  }

  const FormatKernels& kernels_;
  Format format_;
  int outputs_;
  int inputs_;
  int blocks_;
  size_t panel_bytes_;
  Buffer data_;
};

}  // namespace forerun
