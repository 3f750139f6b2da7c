// The kernels of recurrent layers. Each lane is a channel or a value of its own, and adds its terms
// in order. Prefill, decoding, trees and replay all take the same steps, and so get the same bits.
#pragma once

void convolve(const float* const* inputs, int taps, const float* weights, size_t stride, int width,
              float* out) {
  for (int i = 0; i < width; i += kLanes) {
    const int left = width - i;
    Floats sum{};
    for (int tap = 0; tap < taps; ++tap) {
      sum =
          fma(load_up_to(inputs[tap] + i, left), load_up_to(weights + tap * stride + i, left), sum);
    }
    store_up_to(out + i, left, sum);
  }
}

// With S as [key][value]: delta = strength * (value - decay * key S), then S becomes
// decay * S + key' delta, and the result is query S.
template <bool stores, bool answers>
void delta_step_as(const DeltaStep& step) {
  constexpr int kVectors = kStateStrip / kLanes;
  const float *from = step.from, *key = step.key, *query = step.query, *ahead = step.ahead;
  float* to = step.to;
  const int keys = step.key_dim;
  const Floats decay = splat(step.decay);
  Floats delta[kVectors] = {}, sums[kVectors] = {};
  for (int i = 0; i < keys; ++i) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      delta[v] = fma(load(from + i * kStateStrip + v * kLanes), splat(key[i]), delta[v]);
    }
  }
  UNROLL for (int v = 0; v < kVectors; ++v) {
    const int left = step.columns - v * kLanes;
    const Floats value = left > 0 ? load_up_to(step.value + v * kLanes, left) : Floats{};
    delta[v] = fma(delta[v], -decay, value) * step.strength;
  }
  for (int i = 0; i < keys; ++i) {
    if (ahead) {
      UNROLL for (size_t at = 0; at < kStateStrip; at += kLine / sizeof(float)) {
        prefetch_line(ahead + i * kStateStrip + at);
      }
    }
    const Floats own_key = splat(key[i]), own_query = answers ? splat(query[i]) : Floats{};
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats next = fma(own_key, delta[v], load(from + i * kStateStrip + v * kLanes) * decay);
      if (stores) store(to + i * kStateStrip + v * kLanes, next);
      if (answers) sums[v] = fma(next, own_query, sums[v]);
    }
  }
  UNROLL for (int v = 0; v < kVectors; ++v) {
    const int left = step.columns - v * kLanes;
    if (answers && left > 0) store_up_to(step.out + v * kLanes, left, sums[v]);
  }
}

void delta_step(const DeltaStep& step) {
  if (!step.query) return delta_step_as<true, false>(step);
  step.to ? delta_step_as<true, true>(step) : delta_step_as<false, true>(step);
}
