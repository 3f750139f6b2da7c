// The matmul, which cuts a group of panels into register tiles, for any format.
//
// A tile holds R rows by as many panels as the registers allow. Further row tiles find the group in
// the cache, so the weights cross the memory bus once. Prefetching keeps the bus busy while the
// arithmetic runs: a lone row tile looks a little way ahead, and each of several fetches its share
// of the next group.
#pragma once

constexpr int tile_panels(int rows) {
  int panels = kGroupPanels;
  while (panels > 1 && rows * panels * kPanelVectors > kAccumulators) panels /= 2;
  return panels;
}

// A tile is at least two vectors wide, so that each broadcast input is used twice.
constexpr int kTileRows = kAccumulators / (kPanelVectors < 2 ? 2 : kPanelVectors);

// With several row tiles, those of four vectors' width need the fewest instructions per product.
constexpr int kSharedTileRows = kTileRows < 6 ? kTileRows : 6;

constexpr int kPrefetchBytes = 6144;  // in flight, over all of a tile's panels

struct RowTile {
  int first_row;
  int index;
  int count;
};

template <class Format, int R>
__attribute__((noinline)) void multiply_tile(const Matmul& task, RowTile tile) {
  constexpr int P = kDecodes<Format> ? 2 : tile_panels(R), V = P * kPanelVectors;
  constexpr int kLead = (kPrefetchBytes / P + Format::kBytes - 1) / Format::kBytes;  // blocks
  const size_t stride = task.out_stride;
  const int rows = task.rows;
  const size_t share = (Format::kBytes + tile.count - 1) / tile.count;
  for (int panel = 0; panel < kGroupPanels; panel += P) {
    float* out = task.out + tile.first_row * stride + panel * kPanel;
    Floats sums[R][V];
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < V; ++v) {
        sums[r][v] = task.resume ? load(out + r * stride + v * kLanes) : Floats{};
      }
    }
    const size_t offset = panel * task.panel_bytes;
    Blocks<V> weights{task.weights + offset, task.panel_bytes,
                      task.next + offset + tile.index * share * task.blocks,
                      size_t(64 / tile.count)};
    const uint8_t* next_tile =
        panel + P < kGroupPanels ? weights.first + P * task.panel_bytes : task.next;
    const int lead = tile.count == 1 ? min(kLead, task.blocks) : 0;
    if (lead) weights.ahead = weights.first + lead * Format::kBytes;
    const auto* input =
        reinterpret_cast<const typename Format::Input*>(task.input) + tile.first_row;
    for (int left = task.blocks; left > 0; --left) {
      if (left == lead) weights.ahead = next_tile;
      Format::accumulate(sums, weights, input);
      weights.first += Format::kBytes;
      weights.ahead += share;
      input += rows;
    }
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < V; ++v) store(out + r * stride + v * kLanes, sums[r][v]);
    }
  }
}

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls body(Constant<n>) for a run-time n in 1..Limit.
template <int Limit, class Body>
INLINE void with_constant(int n, Body body) {
  if (n == Limit) return body(Constant<Limit>{});
  if constexpr (Limit > 1) with_constant<Limit - 1>(n, body);
}

template <class Format>
void multiply(const Matmul& task) {
  const int most = task.rows <= kTileRows || kDecodes<Format> ? kTileRows : kSharedTileRows;
  const int count = (task.rows + most - 1) / most;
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
void prepare(const float* row, int width, uint8_t* blocks, size_t stride) {
  for (int k = 0; k < width; k += kBlock, blocks += stride) {
    auto& input = *reinterpret_cast<typename Format::Input*>(blocks);
    if (width - k >= kBlock) {
      Format::prepare(row + k, input);
    } else {
      float padded[kBlock] = {};
      __builtin_memcpy(padded, row + k, (width - k) * sizeof(float));
      Format::prepare(padded, input);
    }
  }
}

template <class Format>
constexpr FormatKernels format_kernels() {
  return {Format::kBytes,  sizeof(typename Format::Input),
          Format::pack,    Format::unpack,
          prepare<Format>, multiply<Format>};
}
