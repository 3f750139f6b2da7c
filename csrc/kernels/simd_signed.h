// What NEON and the portable primitives share: four lanes, and products of signed bytes that are
// summed in int32.
#pragma once

#define FORERUN_INT32_SUMS
constexpr bool kHasSpareAdders = false;
constexpr int kByteZero = 0;

INLINE Ints multiply_pairs(Ints w, Ints x) {
  Ints sum{};
  add_pairs(sum, w, x);
  return sum;
}

INLINE bool any_nan(Floats x) {
  const Ints unordered = x != x;
  return (unordered[0] | unordered[1] | unordered[2] | unordered[3]) != 0;
}

using FourBytes = uint8_t __attribute__((vector_size(4)));
INLINE Ints load_u8(const void* p) {
  FourBytes bytes;
  __builtin_memcpy(&bytes, p, sizeof bytes);
  return __builtin_convertvector(bytes, Ints);
}
INLINE Ints load_i8(const void* p) { return (Ints)((Bits)load_u8(p) << 24) >> 24; }
INLINE void store_i8(void* p, Ints x) {
  const FourBytes bytes = __builtin_convertvector(x, FourBytes);
  __builtin_memcpy(p, &bytes, sizeof bytes);
}
