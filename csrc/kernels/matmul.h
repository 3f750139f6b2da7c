// Makes the kernels of any format. The matmul here is that of the float formats, and cuts a group
// of panels into register tiles.
//
// A tile holds R rows by as many panels as the registers allow. Further row tiles find the group in
// the cache, so the weights cross the memory bus once. Prefetching keeps the bus busy while the
// arithmetic runs: a lone row tile looks a little way ahead, and each of several fetches its share
// of the next group.
#pragma once

constexpr int tile_panels(int rows, int most = kGroupPanels) {
  int panels = most;
  while (panels > 1 && rows * panels * kPanelVectors > kAccumulators) panels /= 2;
  return panels;
}

// A tile is at least two vectors wide, so that each broadcast input is used twice.
constexpr int kTileRows = kAccumulators / (kPanelVectors < 2 ? 2 : kPanelVectors);

struct RowTile {
  int first_row;
  int index;
  int count;
};

// Calls body(blocks) for each block of the panels from `panel` on.
template <class Format, int V, class Body>
INLINE void for_each_block(const Matmul& task, RowTile tile, int panel, Body body) {
  constexpr int P = V / kPanelVectors;
  constexpr int kLead = prefetch_lead(P, Format::kBytes);
  const size_t offset = panel * task.panel_stride;
  const size_t share = (Format::kBytes + tile.count - 1) / tile.count;
  Blocks<V> weights{{task.weights + offset, task.panel_stride},
                    task.next + offset + tile.index * share * task.blocks,
                    size_t(64 / tile.count)};
  const uint8_t* next_tile =
      panel + P < kGroupPanels ? weights.first + P * task.panel_stride : task.next;
  const int lead = tile.count == 1 ? min(kLead, task.blocks) : 0;
  if (lead) weights.ahead = weights.first + lead * Format::kBytes;
  for (int left = task.blocks; left > 0; --left) {
    if (left == lead) weights.ahead = next_tile;
    body(weights);
    weights.first += Format::kBytes;
    weights.ahead += share;
  }
}

template <class Format, int R>
__attribute__((noinline)) void multiply_tile(const Matmul& task, RowTile tile) {
  constexpr int P = tile_panels(R), V = P * kPanelVectors;
  const size_t stride = task.out_stride;
  const int input_rows = task.input_rows;
  for (int panel = 0; panel < kGroupPanels; panel += P) {
    float* out = task.out + tile.first_row * stride + panel * kPanel;
    Floats sums[R][V];
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < V; ++v) {
        sums[r][v] = task.resume ? load(out + r * stride + v * kLanes) : Floats{};
      }
    }
    const auto* input = reinterpret_cast<const typename Format::Input*>(task.input) +
                        task.first_row + tile.first_row;
    for_each_block<Format, V>(
        task, tile, panel, LAMBDA(const Blocks<V>& weights) {
          Format::accumulate(sums, weights, input);
          input += input_rows;
        });
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < V; ++v) store(out + r * stride + v * kLanes, sums[r][v]);
    }
  }
}

// Cuts the rows into even tiles.
template <class Format>
void multiply_tiles(const Matmul& task) {
  const int count = (task.rows + kTileRows - 1) / kTileRows;
  for (int index = 0, row = 0; index < count; ++index) {
    int rows = (task.rows - row) / (count - index);
    // 2 and 5 beat 3 and 4 by 8% on AVX2, where three rows fill the registers.
    if (kTileRows == 6 && task.rows == 7 && index == 0) rows = 2;
    with_constant<kTileRows>(rows, [&](auto r) {
      multiply_tile<Format, decltype(r)::value>(task, {row, index, count});
    });
    row += rows;
  }
}

template <class Format>
void prepare(const float* values, int width, uint8_t* prepared, int row, int rows) {
  constexpr int kLength = Format::kInputLength;
  auto* input = reinterpret_cast<typename Format::Input*>(prepared) + row;
  const int end = (width + kBlock - 1) / kBlock * kBlock;  // longer blocks are always whole
  for (int k = 0; k < end; k += kLength, input += rows) {
    float padded[kLength];
    const bool whole = width - k >= kLength;
    if (!whole) {
      __builtin_memset(padded, 0, sizeof padded);
      if (k < width) __builtin_memcpy(padded, values + k, (width - k) * sizeof(float));
    }
    Format::prepare(whole ? values + k : padded, *input);
  }
}

template <class Format>
constexpr FormatKernels format_kernels() {
  FormatKernels kernels{};
  kernels.panel = kPanel;
  if constexpr (requires { Format::kOutputs; }) kernels.panel = Format::kOutputs;
  kernels.block_length = Format::kLength;
  kernels.block_bytes = Format::kBytes;
  kernels.input_bytes = sizeof(typename Format::Input) * (Format::kLength / Format::kInputLength);
  kernels.unpack = Format::unpack;
  kernels.prepare = prepare<Format>;
  kernels.peak = Format::peak;
  if constexpr (requires { Format::multiply; }) {
    kernels.multiply = Format::multiply;
  } else {
    kernels.multiply = multiply_tiles<Format>;
  }
  if constexpr (requires { Format::pack; }) {
    kernels.pack = Format::pack;
  } else {
    kernels.repack = Format::repack;
  }
  return kernels;
}
