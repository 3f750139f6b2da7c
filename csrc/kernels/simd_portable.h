// Primitives in the compiler's generic vectors, for any little-endian processor. See simd.h.
#pragma once

constexpr int kLanes = 4;
constexpr int kAccumulators = 8;
using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Bits = uint32_t __attribute__((vector_size(16)));

// Two roundings, but the same two everywhere, which is all that bit identity needs.
INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

INLINE Bits load_u16(const void* p) {
  uint16_t h[4];
  __builtin_memcpy(h, p, sizeof h);
  return Bits{h[0], h[1], h[2], h[3]};
}

INLINE Floats load_f16(const void* p) {
  const Bits h = load_u16(p);
  const Bits magnitude = h & 0x7fff;
  const Bits subnormal = (Bits)(__builtin_convertvector((Ints)magnitude, Floats) * 0x1p-24f);
  Bits x = (magnitude << 13) + (112u << 23);
  x = magnitude >= 0x7c00 ? x | 0x7f800000 : x;
  x = magnitude < 0x400 ? subnormal : x;
  return (Floats)(x | (h & 0x8000) << 16);
}

// For values within f16's range, or NaN.
INLINE void store_f16(void* p, Floats x) {
  const Bits magnitude = (Bits)x & 0x7fffffff;
  const Bits subnormal = (Bits)((Floats)magnitude + 0.5f) - 0x3f000000;
  Bits h = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  h = magnitude < (113u << 23) ? subnormal : h;
  h = magnitude > 0x7f800000 ? Bits{} + 0x7e00 : h;
  h |= (Bits)x >> 16 & 0x8000;
  const uint16_t out[4] = {uint16_t(h[0]), uint16_t(h[1]), uint16_t(h[2]), uint16_t(h[3])};
  __builtin_memcpy(p, out, sizeof out);
}

INLINE bool any_greater(Floats a, Floats b) {
  const Ints greater = a > b;
  return (greater[0] | greater[1] | greater[2] | greater[3]) != 0;
}

// The signed field of `bits` bits that starts at bit `from` of each lane.
INLINE Ints field(Ints x, int from, int bits) {
  return (Ints)((Bits)x << (32 - from - bits)) >> (32 - bits);
}

INLINE Ints widen_pairs(Ints w, bool odd) { return w >> 8 * odd; }

INLINE void add_product(Floats& sum, Floats w, Floats x) { sum = fma(w, x, sum); }

INLINE void add_pairs(Ints& sum, Ints w, Ints x) {
  sum += field(w, 0, 8) * field(x, 0, 16) + field(w, 16, 8) * field(x, 16, 16);
}

constexpr bool kDotsBytes = false;
INLINE void add_quads(Ints& sum, Ints w, Ints x) {
  for (int from = 0; from < 32; from += 8) sum += field(w, from, 8) * field(x, from, 8);
}

inline Ints look_up(const uint8_t* table, Ints bytes) {
  using Bytes = uint8_t __attribute__((vector_size(16)));
  Bytes found = (Bytes)bytes;
  for (int i = 0; i < 16; ++i) found[i] = table[found[i]];
  return (Ints)found;
}

#include "simd_signed.h"
