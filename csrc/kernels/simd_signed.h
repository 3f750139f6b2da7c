// What NEON and the portable primitives share: four lanes, and products of signed bytes that are
// summed in int32.
#pragma once

INLINE Ints multiply_nibbles(Ints w, Ints x) {
  Ints sum{};
  add_nibbles(sum, w, x);
  return sum;
}
INLINE Ints finish_nibbles(Ints sum) { return sum; }
INLINE Ints negate_nibbles(Ints sum) { return -sum; }
constexpr int kByteZero = 0;
INLINE void add_bytes(Ints& sum, Ints w, Ints x) { add_nibbles(sum, w, x); }

using FourBytes = uint8_t __attribute__((vector_size(4)));
INLINE Ints load_u8(const void* p) {
  FourBytes bytes;
  __builtin_memcpy(&bytes, p, sizeof bytes);
  return __builtin_convertvector(bytes, Ints);
}
INLINE void store_i8(void* p, Ints x) {
  const FourBytes bytes = __builtin_convertvector(x, FourBytes);
  __builtin_memcpy(p, &bytes, sizeof bytes);
}
