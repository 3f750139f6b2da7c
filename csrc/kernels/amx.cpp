// The bf16 matmul for Intel's AMX. For all else, such a processor runs the kernels for VNNI, whose
// flags this unit shares. As in kernels.cpp, nothing here may be shared with another unit.
//
// The integer formats gain nothing from the tiles. Their sums must be scaled after every 32 inputs,
// and taking them out of a tile that often costs as much as computing them with VNNI.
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
constexpr TileShapes kShapes{.row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                             .rows = {kRows, kRows, kRows, kRows, kRows, kRows, kRows, kRows}};

// A block of Bf16Layout is a tile of weights as it is. Even one row goes through the tiles, since
// they round differently from the vector units.
struct TiledBf16 : Bf16Layout, Bf16Inputs {
  static int64_t peak() {
    constexpr int kRounds = 1 << 12;
    configure_tiles(kShapes);
    for (int round = 0; round < kRounds; ++round) add_square<2>();
    release_tiles();
    return int64_t{kRounds} * 2 * kRows * kGroup * kBlock;
  }

  static void multiply(const Matmul& task) {
    configure_tiles(kShapes);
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

}  // namespace

Kernels FORERUN_KERNELS() {
  Kernels kernels = kernels_avx512_vnni;
  kernels.formats[int(Format::bf16)] = format_kernels<TiledBf16>();
  kernels.formats[int(Format::compressed_bf16)] = format_kernels<TiledBf16>();
  return kernels;
}

}  // namespace forerun
