// What the rest of the engine knows of the kernels: plain data and a table of functions.
// Nothing here may emit code, since each instruction set compiles it with its own flags.
#pragma once

#include <cstddef>
#include <cstdint>

#include "block_types.h"

namespace forerun {

// A matrix is stored as panels of 16 outputs, one per vector lane. A panel is a run of blocks,
// each covering 32 inputs or a multiple. Two panels make a group, the least work for one thread.
// A format may have narrower panels, and then more of them in a group.
constexpr int kPanel = 16;
constexpr int kBlock = 32;
constexpr int kGroupPanels = 2;
constexpr int kGroup = kPanel * kGroupPanels;

constexpr int kPageSlots = 64;   // positions in a page of the KV cache
constexpr int kMaxQueries = 48;  // queries that share one read of a head's keys and values
constexpr int kSpan = 512;       // positions that attention sums by themselves
constexpr int kSpareRows = 16;   // a matmul may read this many prepared rows past its last

// Whether prefetches should go all the way to the first-level cache. It changes no result.
extern const bool prefetches_near;

// The formats from `first_block_type` on are those of kBlockTypes.
enum class Format { f32, f16, bf16, compressed_bf16, int8, int4, first_block_type };
constexpr int kFormatCount = int(Format::first_block_type) + kBlockTypeCount;

// One group of outputs times a run of input blocks, for some rows.
struct Matmul {
  const uint8_t* weights;  // the first block of the group's first panel
  const uint8_t* next;     // the same for the group that probably follows, to prefetch
  size_t panel_stride;
  const uint8_t* input;  // prepared, from the first block on
  int input_rows;
  int blocks;
  int first_row, rows;  // of the input's; `out` starts with the first
  float* out;
  size_t out_stride;
  bool resume;  // continue the sums in `out`
};

struct FormatKernels {
  int panel;         // in outputs
  int block_length;  // in inputs
  size_t block_bytes;
  size_t input_bytes;  // of one row, for a block
  // values: [kBlock inputs][kPanel outputs], of which it takes a panel's. False if the format
  // cannot hold them.
  bool (*pack)(const float* values, uint8_t* block);
  // In place of `pack` for a BlockType: takes a stored block for each output of a panel.
  void (*repack)(const uint8_t* const* stored, uint8_t* block);
  // One output's weights in a block.
  void (*unpack)(const uint8_t* block, int lane, float* values);
  // Writes one of `rows` rows into the prepared inputs, which are [run of inputs][row].
  void (*prepare)(const float* values, int width, uint8_t* prepared, int row, int rows);
  void (*multiply)(const Matmul&);
  // Runs only the plain instruction that the format multiplies with, and returns its multiply-adds.
  // For integers that is the vector units', which pairing can beat.
  int64_t (*peak)();
};

enum class CacheType { f32, f16, int8 };

// One KV head of one layer of one sequence. Within a page, keys are [dimension][slot] and values
// are [slot][dimension], so that in both matmuls each lane is an output of its own. In int8,
// the keys and the values are each followed by an f32 scale for each slot.
struct HeadCache {
  uint8_t* const* pages;
  size_t key_offset;
  size_t value_offset;
  int head_dim;
  int padded_dim;  // a multiple of kPanel
  CacheType type;
};

// A query sees positions [first, prefix_len + branch_length). The first `prefix_len` positions lie
// in the slots of the same number; `branch` lists the slots of the rest, root first.
struct Query {
  const float* in;
  float* out;
  int first;
  int prefix_len;
  const int* branch;
  int branch_length;
  float* entropy;     // of its attention, in bits; usually null
  const float* sink;  // one more score, unscaled and with no value; usually null
};

// The part of one query's attention that lies in one span: padded_dim floats, and these beyond.
constexpr int kPartExtra = kPanel;

struct AttentionTask {
  HeadCache cache;
  const Query* queries;
  int count;
  float scale;
  int first_span, end_span;
  float* parts;         // [span][query], from `first_span` on
  float* scratch;       // count * (score_stride + 3 * (padded_dim + kPartExtra)) floats
  size_t score_stride;  // at least kSpan, the pending rows, and two pages
};

constexpr int kMaxTaps = 16;     // of a convolution
constexpr int kStateStrip = 32;  // values of a recurrent state that a step takes together

// One row's step of the gated delta rule, for one strip of one head's state.
struct DeltaStep {
  int key_dim;
  int columns;  // the values that the strip has
  const float* key;
  const float* value;
  float decay, strength;
  const float* query = nullptr;  // null if the row is only replayed
  float* out = nullptr;
  const float* from = nullptr;   // the strip as [key][kStateStrip]
  float* to = nullptr;           // which may be `from`, or null if nothing follows the row
  const float* ahead = nullptr;  // a strip to prefetch, if any
};

constexpr int kMaxRowArguments = 3;
constexpr int kMaxChosen = 64;                   // experts, for one row
constexpr float kNotChosen = -__builtin_inff();  // in place of an expert's weight

// One row of a row-wise operation. Operands and vectors that were not given are null.
struct Row {
  float* out;
  int width;
  const float* operands[kMaxRowArguments];
  const float* vectors[kMaxRowArguments];  // the operation's weights
  const float* numbers;
};

// A row-wise operation, with the least number of each kind of argument that it needs. If it is
// given vectors, it runs on each run of columns of their length by itself.
struct RowKernel {
  const char* name;
  void (*run)(const Row&);
  size_t operands, vectors, numbers;
};

struct Kernels {
  FormatKernels formats[kFormatCount];
  // False if a value was too large for the cache's type.
  bool (*store_slot)(const HeadCache&, int slot, const float* key, const float* value);
  // Without `parts` it does all the spans, and writes the results. With them it does those of the
  // task, and `merge_parts` writes the results when all are done. The bits are the same.
  void (*attend)(const AttentionTask&);
  void (*merge_parts)(const AttentionTask&);
  // out = the sum of inputs[tap] * weights[tap], whose taps are `stride` apart.
  void (*convolve)(const float* const* inputs, int taps, const float* weights, size_t stride,
                   int width, float* out);
  void (*delta_step)(const DeltaStep&);
  const RowKernel* row_kernels;  // the last has no name
  // Rotates dimension i with dimension half + i.
  void (*rotate)(const float* x, const float* cos, const float* sin, float* out, int half);
  // The k largest in falling order, the lowest index first among equals. NaN counts as -infinity.
  void (*top_k)(const float* x, int width, int k, int32_t* indices, float* values);
  double (*log_sum_exp)(const float* x, int width);
  // Reads memory as `streams` interleaved runs, to measure the bandwidth.
  int32_t (*read)(const uint8_t* data, size_t bytes, int streams, size_t prefetch);
};

}  // namespace forerun
