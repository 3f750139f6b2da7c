// The instructions of Intel's AMX that amx.cpp uses. There are eight tiles, each of up to 16 rows
// of 64 bytes. tests/native/tile_model.h has the same functions in plain C++.
//
// They are in assembly because GCC 12's intrinsics do not declare all the memory that they read.
#pragma once

INLINE void configure_tiles(const TileShapes& shapes) {
  asm volatile("ldtilecfg %0" : : "m"(shapes));
}

// Saves the system from storing 8 KiB whenever it switches threads.
INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int Tile>
INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

template <int Tile>
INLINE void load_tile(const void* rows, size_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(rows), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
INLINE void store_tile(void* rows, size_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(rows), "r"(stride), "i"(Tile) : "memory");
}

// Sums[row][output] += Inputs[row][pair][i] * Weights[pair][output][i], from bf16 to f32.
template <int Sums, int Inputs, int Weights>
INLINE void add_bf16_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Inputs), "i"(Weights));
}
