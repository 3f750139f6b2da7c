// AVX2 primitives, with FMA and F16C, and with AVX-VNNI where the unit is compiled for it. See
// simd.h.
#pragma once

constexpr int kLanes = 8;
constexpr int kAccumulators = 12;
constexpr bool kHasSpareAdders = false;  // or no registers to use them with
using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Bits = uint32_t __attribute__((vector_size(32)));

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

INLINE __m128i load_128(const void* p) { return _mm_loadu_si128((const __m128i*)p); }
INLINE Floats load_f16(const void* p) { return _mm256_cvtph_ps(load_128(p)); }
INLINE Bits load_u16(const void* p) { return (Bits)_mm256_cvtepu16_epi32(load_128(p)); }

INLINE void store_f16(void* p, Floats x) {
  _mm_storeu_si128((__m128i*)p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE bool any_greater(Floats a, Floats b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ)) != 0;
}

// In assembly for the reason given in simd_avx512.h.
INLINE void add_product(Floats& sum, Floats w, Floats x) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(w), "x"(x));
}

INLINE bool any_nan(Floats x) { return _mm256_movemask_ps(_mm256_cmp_ps(x, x, _CMP_UNORD_Q)) != 0; }

INLINE Ints widen_pairs(Ints w, bool odd) {
  return (Ints)_mm256_srai_epi16(odd ? (__m256i)w : _mm256_slli_epi16((__m256i)w, 8), 8);
}
INLINE Ints multiply_pairs(Ints w, Ints x) {
  return (Ints)_mm256_madd_epi16((__m256i)w, (__m256i)x);
}
INLINE void add_pairs(Ints& sum, Ints w, Ints x) {
  asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(multiply_pairs(w, x)));
}

#ifdef FORERUN_VNNI
constexpr bool kDotsBytes = true;
constexpr int kByteZero = 128;
INLINE void add_quads(Ints& sum, Ints w, Ints x) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(w), "x"(x));  // w is the unsigned operand
}
#define FORERUN_INT32_SUMS
#else
constexpr bool kDotsBytes = false;
constexpr int kByteZero = 0;
INLINE Ints multiply_quads(Ints w, Ints x) {
  return (Ints)_mm256_maddubs_epi16((__m256i)w, (__m256i)x);
}
INLINE void add_quads(Ints& sum, Ints w, Ints x) {
  asm("vpaddw %1, %0, %0" : "+x"(sum) : "x"(multiply_quads(w, x)));
}
INLINE Ints finish_quads(Ints sum) { return multiply_pairs(sum, (Ints)_mm256_set1_epi16(1)); }
INLINE Ints negate_quads(Ints sum) {
  return (Ints)_mm256_sub_epi16(_mm256_setzero_si256(), (__m256i)sum);
}
#endif

INLINE Ints load_u8(const void* p) {
  return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)p));
}
INLINE Ints load_i8(const void* p) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)p));
}
INLINE void store_i8(void* p, Ints x) {
  const __m128i words =
      _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
  _mm_storel_epi64((__m128i*)p, _mm_packs_epi16(words, words));
}
INLINE Ints look_up(const uint8_t* table, Ints bytes) {
  return (Ints)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_128(table)), (__m256i)bytes);
}
