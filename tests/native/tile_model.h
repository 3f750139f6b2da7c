// A model of csrc/kernels/tiles.h, so that the AMX kernels' layouts and loops run on any processor
// with AVX-512. It traps where the hardware would. It says nothing of speed or of bf16's rounding.
#pragma once

thread_local TileShapes tile_shapes{.palette = 0};
thread_local uint8_t tile_data[8][16][64];

void check(bool legal) {
  if (!legal) __builtin_trap();
}

void configure_tiles(const TileShapes& shapes) {
  check(shapes.palette == 1);
  for (uint8_t byte : shapes.reserved) check(byte == 0);
  for (int tile = 0; tile < 16; ++tile) {
    check(shapes.rows[tile] <= (tile < 8 ? 16 : 0) && shapes.row_bytes[tile] <= 64);
    check((shapes.rows[tile] == 0) == (shapes.row_bytes[tile] == 0));
  }
  tile_shapes = shapes;
  __builtin_memset(tile_data, 0, sizeof tile_data);
}

void release_tiles() { tile_shapes.palette = 0; }

int rows_of(int tile) {
  check(tile_shapes.palette == 1 && tile_shapes.rows[tile] && tile_shapes.row_bytes[tile] % 4 == 0);
  return tile_shapes.rows[tile];
}

template <int Tile>
void zero_tile() {
  __builtin_memset(tile_data[Tile], 0, 64 * rows_of(Tile));
}

template <int Tile>
void load_tile(const void* rows, size_t stride) {
  for (int row = 0; row < rows_of(Tile); ++row) {
    __builtin_memcpy(tile_data[Tile][row], (const char*)rows + row * stride,
                     tile_shapes.row_bytes[Tile]);
  }
}

template <int Tile>
void store_tile(void* rows, size_t stride) {
  for (int row = 0; row < rows_of(Tile); ++row) {
    __builtin_memcpy((char*)rows + row * stride, tile_data[Tile][row], tile_shapes.row_bytes[Tile]);
  }
}

template <class Sum, class Dot>
void add_tiles(int sums, int inputs, int weights, Dot dot) {
  const uint16_t* bytes = tile_shapes.row_bytes;
  check(sums != inputs && sums != weights && inputs != weights);
  check(rows_of(sums) == rows_of(inputs) && bytes[inputs] == 4 * rows_of(weights) &&
        bytes[sums] == bytes[weights]);
  for (int row = 0; row < rows_of(sums); ++row) {
    for (int at = 0; at < bytes[sums]; at += 4) {
      Sum sum = 0;
      for (int k = 0; k < rows_of(weights); ++k) {
        sum += dot(&tile_data[inputs][row][4 * k], &tile_data[weights][k][at]);
      }
      store(&tile_data[sums][row][at], load<Sum>(&tile_data[sums][row][at]) + sum);
    }
  }
}

template <int Sums, int Inputs, int Weights>
void add_bf16_tiles() {
  add_tiles<float>(Sums, Inputs, Weights, [](const uint8_t* a, const uint8_t* b) {
    const auto widen = [](const uint8_t* p) {
      return __builtin_bit_cast(float, uint32_t{load<uint16_t>(p)} << 16);
    };
    return widen(a) * widen(b) + widen(a + 2) * widen(b + 2);
  });
}
