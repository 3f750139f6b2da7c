// A weight matrix, packed in the order that the kernels read it.
#pragma once

#include <span>

#include "buffer.h"
#include "kernels/api.h"
#include "thread_pool.h"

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

  // `out` needs room for the outputs rounded up to kGroup.
  void multiply(Rows in, Rows out, int rows, Buffer& scratch, ThreadPool& pool) const;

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
