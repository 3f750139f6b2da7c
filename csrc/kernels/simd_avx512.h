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

INLINE void store_f16(void* p, Floats x) {
  _mm256_storeu_si256((__m256i*)p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE bool any_greater(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ) != 0; }
INLINE bool any_nan(Floats x) { return _mm512_cmp_ps_mask(x, x, _CMP_UNORD_Q) != 0; }

// The sums are updated in assembly: given intrinsics, GCC reassociates the integer ones and
// shuffles all of them between registers.
INLINE void add_product(Floats& sum, Floats w, Floats x) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
}

INLINE Ints widen_pairs(Ints w, bool odd) {
  return (Ints)_mm512_srai_epi16(odd ? (__m512i)w : _mm512_slli_epi16((__m512i)w, 8), 8);
}
INLINE Ints multiply_pairs(Ints w, Ints x) {
  return (Ints)_mm512_madd_epi16((__m512i)w, (__m512i)x);
}
INLINE void add_pairs(Ints& sum, Ints w, Ints x) {
  asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(multiply_pairs(w, x)));
}

// The unit with the bf16 dot product is for AMD's cores. Intel's run 512 bits on two ports in all.
#ifdef FORERUN_BF16
constexpr bool kHasSpareAdders = true;
INLINE void add_bf16_pairs(Floats& sum, Ints w, Ints x) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
}
#else
constexpr bool kHasSpareAdders = false;
#endif

#ifdef FORERUN_VNNI
constexpr bool kDotsBytes = true;
constexpr int kByteZero = 128;
INLINE void add_quads(Ints& sum, Ints w, Ints x) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));  // w is the unsigned operand
}
#define FORERUN_INT32_SUMS
#else
constexpr bool kDotsBytes = false;
constexpr int kByteZero = 0;
INLINE Ints multiply_quads(Ints w, Ints x) {
  return (Ints)_mm512_maddubs_epi16((__m512i)w, (__m512i)x);
}
INLINE void add_quads(Ints& sum, Ints w, Ints x) {
  asm("vpaddw %1, %0, %0" : "+v"(sum) : "v"(multiply_quads(w, x)));
}
INLINE Ints finish_quads(Ints sum) { return multiply_pairs(sum, (Ints)_mm512_set1_epi16(1)); }
INLINE Ints negate_quads(Ints sum) {
  return (Ints)_mm512_sub_epi16(_mm512_setzero_si512(), (__m512i)sum);
}
#endif

INLINE __m128i load_128(const void* p) { return _mm_loadu_si128((const __m128i*)p); }
INLINE Ints load_u8(const void* p) { return (Ints)_mm512_cvtepu8_epi32(load_128(p)); }
INLINE Ints load_i8(const void* p) { return (Ints)_mm512_cvtepi8_epi32(load_128(p)); }
INLINE void store_i8(void* p, Ints x) {
  _mm_storeu_si128((__m128i*)p, _mm512_cvtepi32_epi8((__m512i)x));
}
INLINE Ints look_up(const uint8_t* table, Ints bytes) {
  return (Ints)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_128(table)), (__m512i)bytes);
}
