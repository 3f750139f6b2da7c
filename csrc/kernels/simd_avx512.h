// AVX-512 primitives, with VNNI and bf16 where the unit is compiled for them. See simd.h.
#pragma once

constexpr int kLanes = 16;
constexpr int kAccumulators = 24;
using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));
using Bits = uint32_t __attribute__((vector_size(64)));

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

INLINE __m256i load_256(const void* p) { return _mm256_loadu_si256((const __m256i*)p); }
INLINE Floats load_f16(const void* p) { return _mm512_cvtph_ps(load_256(p)); }
INLINE Bits load_u16(const void* p) { return (Bits)_mm512_cvtepu16_epi32(load_256(p)); }
INLINE Ints load_i8_pairs(const void* p) { return (Ints)_mm512_cvtepi8_epi16(load_256(p)); }

INLINE void store_f16(void* p, Floats x) {
  _mm256_storeu_si256((__m256i*)p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE bool any_greater(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ) != 0; }

// The sums are updated in assembly: given intrinsics, GCC reassociates the integer ones and
// shuffles all of them between registers.
INLINE void add_product(Floats& sum, Floats w, Floats x) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
}

#ifdef FORERUN_VNNI
INLINE void add_pairs(Ints& sum, Ints w, Ints x) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
}
INLINE void add_nibbles(Ints& sum, Ints w, Ints x) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));  // w is the unsigned operand
}
INLINE Ints finish_nibbles(Ints sum) { return sum; }
INLINE void add_bf16_pairs(Floats& sum, Ints w, Ints x) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
}
#else
INLINE void add_pairs(Ints& sum, Ints w, Ints x) {
  asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(_mm512_madd_epi16((__m512i)w, (__m512i)x)));
}
INLINE void add_nibbles(Ints& sum, Ints w, Ints x) {
  asm("vpaddw %1, %0, %0" : "+v"(sum) : "v"(_mm512_maddubs_epi16((__m512i)w, (__m512i)x)));
}
INLINE Ints finish_nibbles(Ints sum) {
  return (Ints)_mm512_madd_epi16((__m512i)sum, _mm512_set1_epi16(1));
}
#endif
