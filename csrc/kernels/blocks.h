// The kernel for blocks of small integers. Inputs are rounded to 8 bits, with a scale for each
// group. A group is summed exactly in integers, then scaled and added to the f32 total.
#pragma once

// Rounds N inputs to integers within +-limit, and returns their scale.
template <int N>
INLINE float quantize_inputs(const float* x, float limit, Ints (&rounded)[N / kLanes]) {
  Floats largest{}, poison{};
  UNROLL for (int k = 0; k < N; k += kLanes) {
    largest = max(largest, abs(load(x + k)));
    poison += load(x + k) * 0.0f;  // carries a NaN through, which integers would hide
  }
  const float peak = max_lanes(largest);
  const float inverse = peak > 1e-30f ? limit / peak : 0;
  UNROLL for (int k = 0; k < N; k += kLanes) {
    rounded[k / kLanes] = round_to_ints(load(x + k) * inverse);
  }
  return peak / limit + sum_lanes(poison);
}

// What decides the arithmetic. Types that agree in it share the kernel for many rows.
struct GroupShape {
  int length;
  int per_block;
  bool wide;
  bool has_zero;
  bool has_minimum;
};

template <GroupShape S>
struct Groups {
  struct Group {
    int8_t x[S.length];
    float scale;
    float sum;      // of the rounded inputs
    int32_t start;  // the running sum that cancels the levels' zero
  };
  struct Input {
    Group groups[S.per_block];
  };

  static INLINE void add_quad(Ints& total, Ints levels, Ints x) {
    S.wide ? add_bytes(total, levels, x) : add_nibbles(total, levels, x);
  }

  static INLINE void prepare(const float* x, Input& input, int zero) {
    for (Group& group : input.groups) {
      Ints rounded[S.length / kLanes], sum{}, start{};
      group.scale = quantize_inputs<S.length>(x, 127, rounded);
      UNROLL for (int k = 0; k < S.length; k += kLanes) {
        store_i8(group.x + k, rounded[k / kLanes]);
        sum += rounded[k / kLanes];
      }
      if constexpr (S.has_minimum) group.sum = sum_lanes(to_floats(sum)) * group.scale;
      if constexpr (S.has_zero) {
        UNROLL for (int k = 0; k < S.length; k += 4) {
          add_quad(start, (Ints)(Bits{} + zero * byte_mask(1)), splat_word(group.x + k));
        }
        group.start = (S.wide ? -start : negate_nibbles(start))[0];
      }
      x += S.length;
    }
  }

  // Adds one group to a tile, given levels(v, quad), scale(v) and minimum(v).
  template <int R, int V, class Levels, class Scales, class Minimums>
  static INLINE void add(Floats (&sums)[R][V], const Input* in, int group, Levels levels,
                         Scales scale, Minimums minimum) {
    const auto own = LAMBDA(int r)->const Group& { return in[r].groups[group]; };
    Ints totals[R][V];
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < V; ++v) {
        totals[r][v] = S.has_zero ? splat_word(&own(r).start) : Ints{};
      }
    }
    UNROLL for (int quad = 0; quad < S.length / 4; ++quad) {
      outer_product(
          totals, LAMBDA(int v) { return levels(v, quad); },
          LAMBDA(int r) { return splat_word(own(r).x + 4 * quad); },
          LAMBDA(Ints & total, Ints w, Ints x) {
            if (quad == 0 && !S.has_zero && !S.wide) return void(total = multiply_nibbles(w, x));
            add_quad(total, w, x);
          });
      asm("" ::: "memory");  // load the weights again: keeping them would spill totals
    }
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < V; ++v) {
        const Floats total = to_floats(S.wide ? totals[r][v] : finish_nibbles(totals[r][v]));
        Floats sum = fma(total, scale(v) * own(r).scale, sums[r][v]);
        if constexpr (S.has_minimum) sum = fma(minimum(v), splat(own(r).sum), sum);
        sums[r][v] = sum;
      }
    }
  }
};

// A block with a byte for each level and an f32 for each scale. For many rows, blocks are expanded
// to this form once. The integers, the scales and the order of the sums stay, and so do the bits.
template <GroupShape S>
struct Expanded {
  using Input = typename Groups<S>::Input;
  static constexpr int kScaleAt = S.length / 4 * kLine, kMinimumAt = kScaleAt + kLine;
  static constexpr int kGroupBytes = kMinimumAt + S.has_minimum * kLine;
  static constexpr int kBytes = S.per_block * kGroupBytes;

  template <int R, int V>
  static INLINE void accumulate(Floats (&sums)[R][V], const Blocks<V>& w, const Input* in) {
    _Pragma("GCC unroll 1") for (int group = 0; group < S.per_block; ++group) {
      const auto at = LAMBDA(int v, int offset) {
        return w.at(v, group * kGroupBytes + offset, 4);
      };
      Groups<S>::add(
          sums, in, group, LAMBDA(int v, int quad) { return load<Ints>(at(v, quad * kLine)); },
          LAMBDA(int v) { return load(at(v, kScaleAt)); },
          LAMBDA(int v) { return load(at(v, kMinimumAt)); });
    }
  }
};

template <const BlockType& T>
struct Quantized : BlockLayout<T> {
  using Layout = BlockLayout<T>;
  using Layout::kGroups, Layout::kHasMinimum, Layout::kLevelsAt, Layout::kRunBytes;

  // A running sum has room for 32 levels of 5 bits only if they are centred on zero.
  static constexpr int kCentre = kHasMinimum && Layout::kLevelBits == 5 ? 16 : 0;
  static constexpr int kZero = Layout::kZero + kCentre;
  static constexpr GroupShape kShape{T.group, kGroups, Layout::kWide, kZero != 0, kHasMinimum};
  static constexpr int kRunGroups = kBlock / T.group, kGroupQuads = T.group / 4;

  using Input = typename Groups<kShape>::Input;
  using ForManyRows = Expanded<kShape>;

  static INLINE void prepare(const float* x, Input& input) {
    Groups<kShape>::prepare(x, input, kZero);
  }

  template <class At>
  static INLINE Floats minimum(At at, int group) {
    if constexpr (!kHasMinimum) return Floats{};
    if constexpr (!kCentre) return Layout::minimum(at, group);
    return fma(Layout::scale(at, group), splat(kCentre), Layout::minimum(at, group));
  }

  template <int R, int V>
  static INLINE void accumulate(Floats (&sums)[R][V], const Blocks<V>& w, const Input* in) {
    const auto vector = LAMBDA(int v) {
      return [&w, v](int offset, int lane_bytes)
                 __attribute__((always_inline)) { return w.at(v, offset, lane_bytes); };
    };
    constexpr int kHeadLines = (kLevelsAt + kLine - 1) / kLine;
    UNROLL for (int line = 0; line < kHeadLines; ++line) w.prefetch(line);
    // Each s and t has a place of its own, which is a constant only in an unrolled loop.
    Floats scales[kGroups][V], minimums[kGroups][V];
    if constexpr (kGroups > 1) {
      _Pragma("GCC unroll 1") for (int v = 0; v < V; ++v) {
        UNROLL for (int group = 0; group < kGroups; ++group) {
          scales[group][v] = Layout::scale(vector(v), group);
          if constexpr (kHasMinimum) minimums[group][v] = minimum(vector(v), group);
        }
      }
    }
    _Pragma("GCC unroll 1") for (int run = 0; run < T.length / kBlock; ++run) {
      UNROLL for (int part = 0; part < kRunGroups; ++part) {
        // Where the sums and the totals do not both fit in registers, the totals must.
        if constexpr (2 * R * V > kAccumulators) asm("" : "+m"(sums));
        const int group = run * kRunGroups + part;
        const auto levels = LAMBDA(int v, int own_quad) {
          const int quad = part * kGroupQuads + own_quad;
          const int line = quad * Layout::kLevelBits / kQuads;  // spread over the run's quads
          if (v == 0 && line != (quad + 1) * Layout::kLevelBits / kQuads) {
            w.prefetch(kHeadLines + run * Layout::kLevelBits + line);
          }
          return Layout::levels(vector(v), kLevelsAt + run * kRunBytes, quad);
        };
        Groups<kShape>::add(
            sums, in, group, levels,
            LAMBDA(int v) { return kGroups > 1 ? scales[group][v] : Layout::scale(vector(v), 0); },
            LAMBDA(int v) { return kGroups > 1 ? minimums[group][v] : minimum(vector(v), 0); });
      }
    }
  }

  static INLINE void expand(const uint8_t* block, uint8_t* expanded) {
    constexpr int kGroupBytes = ForManyRows::kGroupBytes;
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      const auto at = LAMBDA(int offset, int lane_bytes) {
        return block + offset + lane * lane_bytes;
      };
      uint8_t* out = expanded + 4 * lane;
      UNROLL for (int group = 0; group < kGroups; ++group) {
        store(out + group * kGroupBytes + ForManyRows::kScaleAt, Layout::scale(at, group));
        if constexpr (kHasMinimum)
          store(out + group * kGroupBytes + ForManyRows::kMinimumAt, minimum(at, group));
      }
      for (int run = 0; run < T.length / kBlock; ++run, out += kRunGroups * kGroupBytes) {
        UNROLL for (int quad = 0; quad < kQuads; ++quad) {
          store(out + quad / kGroupQuads * kGroupBytes + quad % kGroupQuads * kLine,
                Layout::levels(at, kLevelsAt + run * kRunBytes, quad));
        }
      }
    }
  }
};
