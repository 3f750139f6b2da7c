// The arithmetic of all integer formats. Inputs are rounded, with a scale for each group of 16 or
// 32. A group is summed exactly in integers, then scaled and added to the f32 total. Since the
// integer sum is exact, each instruction set may reach it in its own way.
#pragma once

// What decides the arithmetic.
struct GroupShape {
  int length;
  int levels;  // how many there are, from 0 on. With 256 they are offset by kByteZero.
  int zero;    // the level that stands for 0
  bool has_minimum;
  bool precise;  // whether inputs need 16 bits
};

// Rounds N inputs to integers within +-limit, and returns their scale.
template <int N>
INLINE float quantize_inputs(const float* x, float limit, Ints (&rounded)[N / kLanes]) {
  Peak peak;
  UNROLL for (int k = 0; k < N; k += kLanes) peak.add(load(x + k));
  if (!peak.is_finite()) {  // rounding would give integers so large that their sums overflow
    UNROLL for (Ints& own : rounded) own = Ints{};
    return kNaN;
  }
  const float factor = peak.factor_for(limit);
  UNROLL for (int k = 0; k < N; k += kLanes) {
    rounded[k / kLanes] = round_to_ints(load(x + k) * factor);
  }
  return peak.value() / limit;
}

// A strip is the outputs whose weights are unpacked together, and then used for all rows.
constexpr int kStrip = 2;      // vectors
constexpr int kBatchRows = 4;  // with a strip, enough independent sums to hide a product's latency

template <GroupShape S>
struct Groups {
  // Without a dot product of bytes, whole bytes are multiplied as 16-bit words. With one, a 16-bit
  // input is two signed bytes, its digits.
  static constexpr bool kWords = S.levels == 256 && !kDotsBytes;
  static constexpr int kDigits = S.precise && !kWords ? 2 : 1;
  static constexpr int kQuads = S.length / 4, kSteps = kWords ? 2 * kQuads : kQuads;

  // Winograd's inner product: (x0 + w1)(x1 + w0) gives two products for one multiplication, less
  // x0 x1 and w0 w1, which each depend on one side alone. Half of the quads go this way, to use
  // the adders that would be idle. The sums must fit a byte, hence the bias and the lower limit.
  static constexpr bool kPaired = kHasSpareAdders && S.levels <= 16;
  static constexpr int kPairedQuads = kPaired ? kQuads / 2 : 0;
  static constexpr int kPairBias[2] = {-8, 120};
  static constexpr float kLimit = kWords || S.precise ? 127 * 257 : kPaired ? 120 : 127;

  struct Input {
    int8_t x[4 * kSteps * kDigits];
    float scale;
    float sum;                   // of the rounded inputs, times the scale
    int32_t start[1 + kPaired];  // the running sum that cancels the levels' zero, and the pairing
  };

  static int64_t peak() {
    if constexpr (kWords) {
      return run_at_peak<Ints, Ints>(2, [](Ints& sum, Ints a, Ints b) { add_pairs(sum, a, b); });
    } else {
      return run_at_peak<Ints, Ints>(4 / kDigits,
                                     [](Ints& sum, Ints a, Ints b) { add_quads(sum, a, b); });
    }
  }

  static INLINE void prepare(const float* x, Input& input) {
    Ints rounded[S.length / kLanes], sum{};
    input.scale = quantize_inputs<S.length>(x, kLimit, rounded);
    UNROLL for (int k = 0; k < S.length; k += kLanes) {
      const Ints own = rounded[k / kLanes];
      sum += own;
      if constexpr (kWords) {
        store_pairs(input.x + 2 * k, own);
      } else {
        store_i8(input.x + k, kDigits == 2 ? (own + 128) >> 8 : own);
        if constexpr (kDigits == 2) store_i8(input.x + S.length + k, own - ((own + 128) & ~255));
      }
    }
    if constexpr (S.has_minimum) input.sum = float(sum_lanes(sum)) * input.scale;
    if constexpr (kDotsBytes) {
      input.start[0] = S.zero ? -S.zero * sum_lanes(sum) : 0;
      if constexpr (kPaired) input.start[1] = input.start[0] - sum_lanes(paired_excess(rounded[0]));
    } else if constexpr (S.zero != 0) {
      Ints start{};
      UNROLL for (int k = 0; k < S.length; k += 4) {
        add_quads(start, splat_byte(S.zero), splat_word(input.x + k));
      }
      input.start[0] = negate_quads(start)[0];
    }
  }

  // One group of a strip, to be unpacked as it is used. `levels(v, quad)` gives a byte for each.
  template <class Levels>
  struct Packed {
    Levels levels;

    INLINE Ints at(int step, int v) const {
      return kWords ? widen_pairs(levels(v, step / 2), step % 2) : levels(v, step);
    }

    INLINE Ints biased(int step, int v) const {
      return add_bytes(at(step, v), splat_byte(kPairBias[step % 2]));
    }
  };

  // The same, unpacked once for many rows: into registers if they fit, and else onto the stack.
  struct Unpacked {
    static constexpr bool kFits = (kSteps + kBatchRows) * kStrip <= kAccumulators;
    Ints steps[kSteps][kStrip];
    Ints excess[kStrip];  // what the paired quads' products hold of the weights alone

    template <class Levels>
    INLINE explicit Unpacked(Packed<Levels> packed) {
      UNROLL for (int v = 0; v < kStrip; ++v) {
        excess[v] = Ints{};
        UNROLL for (int step = 0; step < kSteps; ++step) {
          Ints& own = steps[step][v];
          own = step < kPairedQuads ? packed.biased(step, v) : packed.at(step, v);
          if (step < kPairedQuads && step % 2) add_quads(excess[v], own, steps[step - 1][v]);
          if constexpr (kDotsMatrices) {
            if (step % 2) zip_quads(steps[step - 1][v], own);
          }
        }
      }
    }

    INLINE Ints at(int step, int v) const { return steps[step][v]; }
    INLINE Ints biased(int step, int v) const { return steps[step][v]; }

    // Or the compiler would spill totals, to keep some of the weights in registers.
    INLINE void keep_in_memory() {
      if constexpr (!kFits) asm("" : "+m"(*this));
    }
  };

  static INLINE Floats add_total(Floats sum, Ints total, Floats scale, const Floats& minimum,
                                 const Input& in) {
    sum = fma(to_floats(total), scale * in.scale, sum);
    return S.has_minimum ? fma(minimum, splat(in.sum), sum) : sum;
  }

  // Adds one group of a strip to R rows of `out`.
  template <int R, class Weights>
  static INLINE void add(Weights& w, const Floats* scales, const Floats* minimums, const Input* in,
                         float* out, size_t stride) {
    constexpr bool kPairs = kPairsRows<R, Weights>;
    Ints totals[R][kStrip] = {};
    if constexpr (kDigits == 2) add_products(totals, w, in, 0);
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < kStrip; ++v) {
        if constexpr (kDigits == 2) totals[r][v] = (Ints)((Bits)totals[r][v] << 8);
        if constexpr (kPairs || S.zero) totals[r][v] += splat_word(&in[r].start[kPairs]);
      }
    }
    add_products(totals, w, in, kDigits - 1);
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < kStrip; ++v) {
        float* own = out + r * stride + v * kLanes;
        const Ints total = kWords ? totals[r][v] : finish_quads(totals[r][v]);
        store(own, add_total(load(own), total, scales[v], minimums[v], in[r]));
      }
    }
  }

 private:
  // What the paired quads' products hold of the inputs alone, to be summed over the lanes.
  static INLINE Ints paired_excess(Ints x) {
    static_assert(4 * kPairedQuads <= kLanes);
    Ints bias, first;
    UNROLL for (int i = 0; i < kLanes; ++i) {
      bias[i] = i / 4 < kPairedQuads ? kPairBias[i / 4 % 2] : 0;
      first[i] = i / 4 < kPairedQuads && i / 4 % 2 == 0 ? -1 : 0;
    }
    return x * (bias + (swap_lanes<4>(x) & first));
  }

  template <class Weights>
  static constexpr bool kUnpacked = requires { Weights::kFits; };

  // Pairing costs some work for the weights, which a few rows would not repay.
  template <int R, class Weights>
  static constexpr bool kPairsRows = kPaired && (kUnpacked<Weights> || R > 6);

  template <int R, class Weights>
  static INLINE void add_products(Ints (&totals)[R][kStrip], Weights& w, const Input* in,
                                  int digit) {
    constexpr int kPlainFrom = kPairsRows<R, Weights> ? kPairedQuads : 0;
    const auto inputs = LAMBDA(int r, int step) { return in[r].x + digit * S.length + 4 * step; };
    if constexpr (kUnpacked<Weights>) w.keep_in_memory();
    if constexpr (kUnpacked<Weights> && kDotsMatrices) return add_matrices(totals, w.steps, inputs);
    Ints excess[kStrip] = {};
    UNROLL for (int step = 0; step < kPlainFrom; step += 2) {
      Ints w0[kStrip], w1[kStrip];
      UNROLL for (int v = 0; v < kStrip; ++v) {
        w0[v] = w.biased(step, v);
        w1[v] = w.biased(step + 1, v);
        if constexpr (kUnpacked<Weights>) {
          excess[v] = w.excess[v];
        } else {
          add_quads(excess[v], w1[v], w0[v]);
        }
      }
      UNROLL for (int r = 0; r < R; ++r) {
        const Ints x0 = splat_word(inputs(r, step)), x1 = splat_word(inputs(r, step + 1));
        UNROLL for (int v = 0; v < kStrip; ++v) {
          add_quads(totals[r][v], add_bytes(x0, w1[v]), add_bytes(x1, w0[v]));
          if (step + 2 == kPlainFrom) totals[r][v] -= excess[v];
        }
      }
      if constexpr (!kUnpacked<Weights>) asm("" ::: "memory");
    }
    UNROLL for (int step = kPlainFrom; step < kSteps; ++step) {
      outer_product(
          totals, LAMBDA(int v) { return w.at(step, v); },
          LAMBDA(int r) { return splat_word(inputs(r, step)); },
          LAMBDA(Ints & total, Ints levels, Ints x) {
            if (step || digit || S.zero)
              return kWords ? add_pairs(total, levels, x) : add_quads(total, levels, x);
            total = kWords ? multiply_pairs(levels, x) : multiply_quads(levels, x);
          });
      if constexpr (!kUnpacked<Weights>) asm("" ::: "memory");  // unpacking ahead would spill
    }
  }
};
