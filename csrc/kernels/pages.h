// How a page of the KV cache holds one head's keys and values, in each CacheType.
#pragma once

constexpr float kLargestF16 = 65504;

// Calls body with a value of the type that the cache stores. uint16_t stands for f16.
template <class Body>
INLINE void with_stored_type(CacheType type, Body body) {
  if (type == CacheType::f32) return body(float{});
  type == CacheType::f16 ? body(uint16_t{}) : body(int8_t{});
}

template <class Stored>
constexpr bool kHasScales = sizeof(Stored) == 1;

INLINE Floats load_stored(const float* p) { return load(p); }
INLINE Floats load_stored(const uint16_t* p) { return load_f16(p); }
INLINE Floats load_stored(const int8_t* p) { return to_floats(load_i8(p)); }

INLINE void store_stored(float* p, Floats x) { store(p, x); }
INLINE void store_stored(uint16_t* p, Floats x) {
  store_f16(p, min(max(x, splat(-kLargestF16)), splat(kLargestF16)));
}
INLINE void store_stored(int8_t* p, Floats x) { store_i8(p, round_to_ints(x)); }

template <class Stored>
INLINE Stored* keys_of(const HeadCache& cache, int page) {
  return reinterpret_cast<Stored*>(cache.pages[page] + cache.key_offset);
}

template <class Stored>
INLINE Stored* value_of(const HeadCache& cache, int slot) {
  return reinterpret_cast<Stored*>(cache.pages[slot / kPageSlots] + cache.value_offset) +
         slot % kPageSlots * cache.padded_dim;
}

// Only to prefetch: after the last head, it is past the page.
template <class Stored>
INLINE const Stored* next_heads_keys(const HeadCache& cache, int page) {
  return reinterpret_cast<Stored*>(uintptr_t(cache.pages[page]) + 2 * cache.value_offset -
                                   cache.key_offset);
}

// The scales that follow a page's keys, or its values.
template <class Stored>
INLINE float* scales_of(const HeadCache& cache, const Stored* block) {
  return (float*)(block + kPageSlots * cache.padded_dim);
}

template <class Stored>
INLINE void prefetch_scales(const HeadCache& cache, const Stored* block) {
  UNROLL for (size_t slot = 0; slot < kPageSlots; slot += kLine / sizeof(float)) {
    prefetch_line(scales_of(cache, block) + slot);
  }
}

INLINE void apply_scales(float* x, const float* scales, int count) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) store(x + i, load(x + i) * load(scales + i));
  for (; i < count; ++i) x[i] *= scales[i];
}

template <class Stored>
bool store_slot_as(const HeadCache& cache, int slot, const float* key, const float* value) {
  const int dim = cache.head_dim, column = slot % kPageSlots;
  bool fits = true;
  // Returns the factor that takes a key or a value to what is stored.
  const auto factor_of = LAMBDA(const float* x, const Stored* block) {
    Peak peak;
    for (int d = 0; d < dim; d += kLanes) peak.add(load_up_to(x + d, dim - d));
    if constexpr (sizeof(Stored) == 2) fits &= !any_greater(peak.largest, splat(kLargestF16));
    if constexpr (!kHasScales<Stored>) return 1.0f;
    scales_of(cache, block)[column] = peak.is_finite() ? peak.value() / 127 : kNaN;
    return peak.factor_for(127);
  };
  Stored *keys = keys_of<Stored>(cache, slot / kPageSlots), *values = value_of<Stored>(cache, slot);
  const float key_factor = factor_of(key, keys);
  const float value_factor = factor_of(value, value_of<Stored>(cache, slot - column));
  for (int d = 0; d < dim; d += kLanes) {
    Stored rounded[kLanes];
    store_stored(rounded, load_up_to(key + d, dim - d) * key_factor);
    for (int i = 0; i < min(kLanes, dim - d); ++i) keys[(d + i) * kPageSlots + column] = rounded[i];
    store_stored(values + d, load_up_to(value + d, dim - d) * value_factor);
  }
  return fits;
}

bool store_slot(const HeadCache& cache, int slot, const float* key, const float* value) {
  bool fits = true;
  with_stored_type(cache.type, [&](auto stored) {
    fits = store_slot_as<decltype(stored)>(cache, slot, key, value);
  });
  return fits;
}
