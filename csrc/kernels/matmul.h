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

template <class Format>
constexpr bool kExpands = requires { typename Format::ForManyRows; };

// The tallest tile that decodes quantised blocks by itself. Each height and type is a kernel to
// compile, so tall ones exist only where the products are quick enough for decoding to matter.
#if defined(FORERUN_PORTABLE)
constexpr int kDecodingRows = 0;
#elif defined(FORERUN_VNNI)
constexpr int kDecodingRows = kTileRows;
#else
constexpr int kDecodingRows = kLanes == 8 ? 5 : 6;  // AVX2 has no registers for a sixth
#endif

constexpr int kPrefetchBytes = 6144;  // in flight, over all of a tile's panels

struct RowTile {
  int first_row;
  int index;
  int count;
};

template <class Format, int R>
__attribute__((noinline)) void multiply_tile(const Matmul& task, RowTile tile) {
  constexpr int kNarrow = kPanelVectors == 1 ? 2 : 1;
  constexpr int P = kDecodes<Format> || (kExpands<Format> && R > 2) ? kNarrow : tile_panels(R);
  constexpr int V = P * kPanelVectors;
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

// Cuts the rows into even tiles of at most Most, and calls before(tile) ahead of each.
template <class Format, int Most, class Before>
INLINE void multiply_tiles(const Matmul& task, int most, Before before) {
  const int count = (task.rows + most - 1) / most;
  for (int index = 0, row = 0; index < count; ++index) {
    int rows = (task.rows - row) / (count - index);
    // 2 and 5 beat 3 and 4 by 8% on AVX2, where three rows fill the registers.
    if (Most == 6 && task.rows == 7 && index == 0) rows = 2;
    const RowTile tile{row, index, count};
    before(tile);
    with_constant<Most>(rows,
                        [&](auto r) { multiply_tile<Format, decltype(r)::value>(task, tile); });
    row += rows;
  }
}

// Expands a stretch of the group's blocks, small enough to stay in the first-level cache, and runs
// all row tiles on that.
template <class Format>
void multiply_expanded(const Matmul& task) {
  using Plain = typename Format::ForManyRows;
  constexpr int kStretch = kLongestBlock / Format::kLength;
  constexpr size_t kPanelBytes = kStretch * Plain::kBytes, kPacked = kStretch * Format::kBytes;
  alignas(64) uint8_t expanded[kGroupPanels * kPanelBytes];
  for (int first = 0; first < task.blocks; first += kStretch) {
    const int blocks = min(kStretch, task.blocks - first);
    const uint8_t* packed = task.weights + first * Format::kBytes;
    for (int panel = 0; panel < kGroupPanels; ++panel) {
      for (int i = 0; i < blocks; ++i) {
        Format::expand(packed + panel * task.panel_bytes + i * Format::kBytes,
                       expanded + panel * kPanelBytes + i * Plain::kBytes);
      }
    }
    const uint8_t* ahead = first + blocks < task.blocks ? packed + kPacked : task.next;
    const uint8_t* input = task.input + size_t(first) * task.rows * sizeof(typename Format::Input);
    multiply_tiles<Plain, kSharedTileRows>(
        {expanded, expanded, kPanelBytes, input, blocks, task.rows, task.out, task.out_stride,
         task.resume || first > 0},
        kSharedTileRows, [&](RowTile tile) {
          for (size_t at = tile.index * kLine; at < kPacked + kLine; at += tile.count * kLine) {
            UNROLL for (int p = 0; p < kGroupPanels; ++p) {
              prefetch_line(ahead + p * task.panel_bytes + at);
            }
          }
        });
  }
}

template <class Format>
void multiply(const Matmul& task) {
  if constexpr (kExpands<Format>) {
    if (task.rows > 3 * kDecodingRows) return multiply_expanded<Format>(task);
    if constexpr (kDecodingRows)
      multiply_tiles<Format, kDecodingRows>(task, kDecodingRows, [](RowTile) {});
  } else {
    const int most = task.rows <= kTileRows || kDecodes<Format> ? kTileRows : kSharedTileRows;
    multiply_tiles<Format, kTileRows>(task, most, [](RowTile) {});
  }
}

template <class Format>
void prepare(const float* row, int width, uint8_t* blocks, size_t stride) {
  for (int k = 0; k < width; k += Format::kLength, blocks += stride) {
    float padded[Format::kLength];
    const bool whole = width - k >= Format::kLength;
    if (!whole) {
      __builtin_memset(padded, 0, sizeof padded);
      __builtin_memcpy(padded, row + k, (width - k) * sizeof(float));
    }
    Format::prepare(whole ? row + k : padded, *reinterpret_cast<typename Format::Input*>(blocks));
  }
}

template <class Format>
constexpr FormatKernels format_kernels() {
  FormatKernels kernels{Format::kLength, Format::kBytes,  sizeof(typename Format::Input),
                        nullptr,         nullptr,         Format::unpack,
                        prepare<Format>, multiply<Format>};
  if constexpr (requires { Format::pack; }) {
    kernels.pack = Format::pack;
  } else {
    kernels.repack = Format::repack;
  }
  return kernels;
}
