// The matmuls that use Intel's AMX. For all else, such a processor runs the kernels for VNNI, whose
// flags this unit shares. As in kernels.cpp, nothing here may be shared with another unit.
#include <immintrin.h>

#include "api.h"

#ifndef FORERUN_TILES
#define FORERUN_TILES "tiles.h"
#endif

namespace forerun {

extern const Kernels kernels_avx512_vnni;

namespace {
// clang-format off
#include "simd.h"
#include "formats.h"
#include "block_layout.h"
#include "groups.h"
#include "blocks.h"
#include "quantized.h"
#include "matmul.h"
// clang-format on

struct alignas(64) TileShapes {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

#include FORERUN_TILES

constexpr int kRows = 16;  // of a tile. Those past a matmul's last are computed, and dropped.
static_assert(kGroupPanels == 2 && kRows <= kSpareRows);

// Tiles 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 the weights of a group's two panels.
// Another library may use the tiles on this thread, so each matmul sets their shapes anew.
template <int InputBytes>
constexpr TileShapes kShapes{
    .row_bytes = {64, 64, 64, 64, InputBytes, InputBytes, 64, 64},
    .rows = {kRows, kRows, kRows, kRows, kRows, kRows, InputBytes / 4, InputBytes / 4}};

// A block of Bf16Layout is a tile of weights as it is. Even one row goes through the tiles, since
// they round differently from the vector units.
struct TiledBf16 : Bf16Layout, Bf16Inputs {
  static int64_t peak() {
    constexpr int kRounds = 1 << 12;
    configure_tiles(kShapes<64>);
    for (int round = 0; round < kRounds; ++round) add_square<2>();
    release_tiles();
    return int64_t{kRounds} * 2 * kRows * kGroup * kBlock;
  }

  static void multiply(const Matmul& task) {
    configure_tiles(kShapes<64>);
    const int count = (task.rows + 2 * kRows - 1) / (2 * kRows);
    for (int index = 0; index < count; ++index) {
      const RowTile tile{index * 2 * kRows, index, count};
      (task.rows - tile.first_row > kRows ? multiply_rows<2> : multiply_rows<1>)(task, tile);
    }
    release_tiles();
  }

 private:
  template <int RowTiles>
  static INLINE void add_square() {
    add_bf16_tiles<0, 4, 6>();
    add_bf16_tiles<1, 4, 7>();
    if (RowTiles == 2) add_bf16_tiles<2, 5, 6>();
    if (RowTiles == 2) add_bf16_tiles<3, 5, 7>();
  }

  template <int RowTiles>
  static void multiply_rows(const Matmul& task, RowTile tile) {
    // Rows that do not fill their tiles go by way of a copy.
    alignas(64) float copy[RowTiles * kRows][kGroup];
    const int rows = min(RowTiles * kRows, task.rows - tile.first_row);
    const bool whole = rows == RowTiles * kRows;
    float* const out = task.out + tile.first_row * task.out_stride;
    float* const sums = whole ? out : copy[0];
    const size_t stride = whole ? task.out_stride : kGroup;
    const auto for_each_tile = LAMBDA(auto body) {
      body(Constant<0>{}, sums);
      body(Constant<1>{}, sums + kPanel);
      if (RowTiles == 2) body(Constant<2>{}, sums + kRows * stride);
      if (RowTiles == 2) body(Constant<3>{}, sums + kRows * stride + kPanel);
    };
    for (int row = 0; row < rows && !whole && task.resume; ++row) {
      __builtin_memcpy(copy[row], out + row * task.out_stride, sizeof copy[row]);
    }
    for_each_tile(LAMBDA(auto number, float* own) {
      constexpr int kTile = decltype(number)::value;
      task.resume ? load_tile<kTile>(own, stride * sizeof(float)) : zero_tile<kTile>();
    });

    const Input* in = reinterpret_cast<const Input*>(task.input) + task.first_row + tile.first_row;
    for_each_block<TiledBf16, 2>(
        task, tile, 0, LAMBDA(const Blocks<2>& weights) {
          load_tile<4>(in, sizeof *in);
          load_tile<6>(weights.at(0, 0, 0), kLine);
          load_tile<7>(weights.at(1, 0, 0), kLine);
          if (RowTiles == 2) load_tile<5>(in + kRows, sizeof *in);
          add_square<RowTiles>();
          UNROLL for (int line = 0; line < kBytes / kLine; ++line) weights.prefetch(line);
          in += task.input_rows;
        });

    for_each_tile(LAMBDA(auto number, float* own) {
      store_tile<decltype(number)::value>(own, stride * sizeof(float));
    });
    for (int row = 0; row < rows && !whole; ++row) {
      __builtin_memcpy(out + row * task.out_stride, copy[row], sizeof copy[row]);
    }
  }
};

// The tiles give each group's exact total, and the vector units scale it as the kernels for VNNI
// do. So the bits are theirs, and they keep the matmuls with too few rows to fill a tile.
template <class Format, int Index>
void multiply_integers(const Matmul& task) {
  if (task.rows <= kFewRows) return kernels_avx512_vnni.formats[Index].multiply(task);
  using Arithmetic = typename Format::Arithmetic;
  using Input = typename Format::Input;
  constexpr int kLength = Format::kInputLength, kDigits = Arithmetic::kDigits;

  // The vector units work on one step's totals while the tiles compute those of the next.
  struct Step {
    Ints totals[kDigits][kRows][kStrip];
    Floats scales[kStrip], minimums[kStrip];
    const Input* in;
    float* out;
    int rows = 0;
  } steps[2];
  const size_t stride = task.out_stride;
  const auto finish = LAMBDA(const Step& step) {
    for (int r = 0; r < step.rows; ++r) {
      UNROLL for (int v = 0; v < kStrip; ++v) {
        Ints total = step.totals[0][r][v];
        if constexpr (kDigits == 2) total = total * 256 + step.totals[1][r][v];
        float* own = step.out + r * stride + v * kLanes;
        store(own, Arithmetic::add_total(load(own), total, step.scales[v], step.minimums[v],
                                         step.in[r]));
      }
    }
  };

  start_sums(task);
  configure_tiles(kShapes<kLength>);
  int turn = 0;
  Format::for_each_group(
      task, LAMBDA(auto group, const Input* in) {
        Ints levels[kLength / 4][kStrip];
        UNROLL for (int quad = 0; quad < kLength / 4; ++quad) {
          UNROLL for (int v = 0; v < kStrip; ++v) {
            levels[quad][v] = add_bytes(group.levels(v, quad), splat_byte(-Format::kZero));
          }
        }
        load_tile<6>(&levels[0][0], sizeof levels[0]);
        load_tile<7>(&levels[0][1], sizeof levels[0]);
        for (int row = 0; row < task.rows; row += kRows, turn ^= 1) {
          Step& step = steps[turn];
          const auto multiply_digit = LAMBDA(auto digit) {
            constexpr int D = decltype(digit)::value;
            load_tile<4 + D>(in[row].x + D * kLength, sizeof *in);
            zero_tile<2 * D>();
            zero_tile<2 * D + 1>();
            add_byte_tiles<2 * D, 4 + D, 6>();
            add_byte_tiles<2 * D + 1, 4 + D, 7>();
          };
          multiply_digit(Constant<0>{});
          if constexpr (kDigits == 2) multiply_digit(Constant<1>{});
          finish(steps[turn ^ 1]);
          store_tile<0>(&step.totals[0][0][0], sizeof step.totals[0][0]);
          store_tile<1>(&step.totals[0][0][1], sizeof step.totals[0][0]);
          if constexpr (kDigits == 2) {
            store_tile<2>(&step.totals[1][0][0], sizeof step.totals[0][0]);
            store_tile<3>(&step.totals[1][0][1], sizeof step.totals[0][0]);
          }
          UNROLL for (int v = 0; v < kStrip; ++v) {
            step.scales[v] = group.scales[v];
            step.minimums[v] = Format::kHasMinimum ? group.minimums[v] : Floats{};
          }
          step.in = in + row;
          step.out = task.out + row * stride;
          step.rows = min(kRows, task.rows - row);
        }
      });
  finish(steps[turn ^ 1]);
  release_tiles();
}

template <int Index = 0>
void use_tiles_for_blocks(Kernels& kernels) {
  constexpr int kFormat = int(Format::first_block_type) + Index;
  kernels.formats[kFormat].multiply = multiply_integers<Quantized<kBlockType<Index>>, kFormat>;
  if constexpr (Index + 1 < kBlockTypeCount) use_tiles_for_blocks<Index + 1>(kernels);
}

}  // namespace

Kernels FORERUN_KERNELS() {
  Kernels kernels = kernels_avx512_vnni;
  constexpr int kInt8At = int(Format::int8), kInt4At = int(Format::int4);
  kernels.formats[int(Format::bf16)] = format_kernels<TiledBf16>();
  kernels.formats[int(Format::compressed_bf16)] = format_kernels<TiledBf16>();
  kernels.formats[kInt8At].multiply = multiply_integers<Int8, kInt8At>;
  kernels.formats[kInt4At].multiply = multiply_integers<Int4, kInt4At>;
  use_tiles_for_blocks(kernels);
  return kernels;
}

}  // namespace forerun
