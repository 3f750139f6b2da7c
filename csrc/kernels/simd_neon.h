// NEON primitives, with sdot where the unit is compiled for it. See simd.h.
#pragma once

constexpr int kLanes = 4;
constexpr int kAccumulators = 24;
using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Bits = uint32_t __attribute__((vector_size(16)));

INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

INLINE Floats load_f16(const void* p) {
  return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8((const uint8_t*)p)));
}
INLINE Bits load_u16(const void* p) {
  return vmovl_u16(vreinterpret_u16_u8(vld1_u8((const uint8_t*)p)));
}

// The four first halves of the pairs, then the four second halves, as add_pairs wants them.
INLINE Ints load_i8_pairs(const void* p) {
  const int8x8_t order = {0, 2, 4, 6, 1, 3, 5, 7};
  return (Ints)vmovl_s8(vtbl1_s8(vld1_s8((const int8_t*)p), order));
}

INLINE void store_f16(void* p, Floats x) {
  vst1_u8((uint8_t*)p, vreinterpret_u8_f16(vcvt_f16_f32(x)));
}

INLINE bool any_greater(Floats a, Floats b) { return vmaxvq_u32(vcgtq_f32(a, b)) != 0; }

INLINE void add_product(Floats& sum, Floats w, Floats x) { sum = fma(w, x, sum); }

INLINE void add_pairs(Ints& sum, Ints w, Ints x) {
  sum = vmlal_laneq_s16(sum, vget_low_s16((int16x8_t)w), (int16x8_t)x, 0);
  sum = vmlal_high_laneq_s16(sum, (int16x8_t)w, (int16x8_t)x, 1);
}

INLINE void add_nibbles(Ints& sum, Ints w, Ints x) {
#ifdef __ARM_FEATURE_DOTPROD
  sum = vdotq_s32(sum, (int8x16_t)w, (int8x16_t)x);
#else
  const int16x8_t low = vmull_s8(vget_low_s8((int8x16_t)w), vget_low_s8((int8x16_t)x));
  const int16x8_t high = vmull_high_s8((int8x16_t)w, (int8x16_t)x);
  sum = vpadalq_s16(sum, vpaddq_s16(low, high));
#endif
}

INLINE Ints look_up(const uint8_t* table, Ints bytes) {
  return (Ints)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)bytes);
}

#include "simd_signed.h"
