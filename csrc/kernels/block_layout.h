// How a panel holds a block of any BlockType, and how stored blocks get there.
//
// Repacking only moves bits. A panel's block is stripes in which each output has the same number of
// bytes: d, then m, then the words that hold every s and t in a row, and then the levels. Those
// come 32 inputs at a time, as lines of [output][4 inputs] for the low bits and then for the high.
// A line of 4 bits holds two such quads of inputs, one of 2 bits four, and one of 1 bit all eight.
#pragma once

// The lowest `bits` bits of each byte.
constexpr uint32_t byte_mask(int bits) { return ((1u << bits) - 1) * 0x01010101u; }

template <const BlockType& T>
struct BlockLayout {
  // With a panel for each of AVX2's vectors, a thread reads four streams and not two. That gives
  // one row a tenth more bandwidth on a Zen 3.
  static constexpr int kOutputs = kLanes == 8 ? kLanes : kPanel;
  static constexpr int kStripe = 4 * kOutputs;  // the bytes of a line
  static constexpr int kLength = T.length, kGroups = T.length / T.group;
  static constexpr bool kHasMinimum = T.m >= 0;
  static constexpr int kLevelBits = T.low.bits + T.high.bits;
  static constexpr int kFieldBits = T.scale_low.bits + T.scale_high.bits;
  static constexpr int kFields = kFieldBits ? kGroups * (1 + kHasMinimum) : 0;

  static constexpr int kMinimumAt = kOutputs * (T.kind == Scale::power_of_two ? 1 : 2);
  static constexpr int kFieldsAt = kMinimumAt + 2 * kOutputs * kHasMinimum;
  static constexpr int kLevelsAt = kFieldsAt + (kFields * kFieldBits + 31) / 32 * kStripe;
  static constexpr int kRunBytes = kLevelBits * kStripe;  // 32 inputs' levels
  static constexpr int kBytes = kLevelsAt + kLength / kBlock * kRunBytes;

  // Levels that need a whole byte take other instructions, which may want them unsigned.
  static constexpr bool kWide = kLevelBits == 8 || T.table == kNonLinear;
  static constexpr int kZero = kWide ? kByteZero : T.zero;

  // In what follows, at(offset, lane_bytes) gives one vector's part of a stripe.

  // The levels of one quad of inputs, a byte each. `run` is the offset of its 32 inputs' lines.
  template <class At>
  static INLINE Ints levels(At at, int run, int quad) {
    const auto part = LAMBDA(int offset, int bits, int place) {
      const int from = quad % (8 / bits) * bits;
      const Bits line = load<Bits>(at(offset + quad / (8 / bits) * kStripe, 4));
      const Bits moved = from >= place ? line >> (from - place) : line << (place - from);
      return moved & byte_mask(bits) << place;
    };
    Bits bits = part(run, T.low.bits, 0);
    if constexpr (T.high.bits) bits |= part(run + T.low.bits * kStripe, T.high.bits, T.low.bits);
    if constexpr (T.table != nullptr) return look_up(kTable.bytes, (Ints)bits);
    return (Ints)bits;
  }

  template <class At>
  static INLINE Floats scale(At at, int group) {
    Floats d;
    if constexpr (T.kind == Scale::power_of_two) {  // 2^(e - 128), with subnormals as 0
      d = (Floats)(max(load_u8(at(0, 1)) - 1, Ints{}) << 23);
    } else {
      d = T.kind == Scale::f16 ? load_f16(at(0, 2)) : load_bf16(at(0, 2));
    }
    if constexpr (kFields) return d * to_floats(field(at, group) - T.scale_zero);
    return d;
  }

  // What is added to each of the group's weights.
  template <class At>
  static INLINE Floats minimum(At at, int group) {
    const Floats m = load_f16(at(kMinimumAt, 2));
    if constexpr (kFields) return -m * to_floats(field(at, kGroups + group));
    return m;
  }

  static void unpack(const uint8_t* block, int lane, float* values) {
    const auto at = LAMBDA(int offset, int lane_bytes) {
      return block + offset + lane / kLanes * kLanes * lane_bytes;
    };
    for (int k = 0; k < kLength; k += 4) {
      const int group = k / T.group, own = lane % kLanes;
      const int32_t quad = levels(at, kLevelsAt + k / kBlock * kRunBytes, k % kBlock / 4)[own];
      for (int i = 0; i < 4; ++i) {
        values[k + i] = scale(at, group)[own] * float(int8_t((quad >> 8 * i) - kZero));
        if constexpr (kHasMinimum) values[k + i] += minimum(at, group)[own];
      }
    }
  }

  static void repack(const uint8_t* const* stored, uint8_t* block) {
    constexpr int kScaleBytes = kMinimumAt / kOutputs;
    for (int lane = 0; lane < kOutputs; ++lane) {
      __builtin_memcpy(block + lane * kScaleBytes, stored[lane] + T.d, kScaleBytes);
      if constexpr (kHasMinimum)
        __builtin_memcpy(block + kMinimumAt + 2 * lane, stored[lane] + T.m, 2);
    }
    for (int lane = 0; lane < kOutputs; lane += kLanes) {
      if constexpr (kFields) repack_fields(stored + lane, block + kFieldsAt + 4 * lane);
      uint8_t* lines = block + kLevelsAt + 4 * lane;
      repack_levels<T.low>(stored + lane, lines);
      if constexpr (T.high.bits) repack_levels<T.high>(stored + lane, lines + T.low.bits * kStripe);
    }
  }

 private:
  struct Table {
    uint8_t bytes[16] = {};
    constexpr Table() {
      for (int i = 0; T.table && i < 16; ++i) bytes[i] = uint8_t(T.table[i] + kWide * kByteZero);
    }
  };
  static constexpr Table kTable{};

  template <class At>
  static INLINE Ints field(At at, int index) {
    const int word = index * kFieldBits / 32, shift = index * kFieldBits % 32;
    Bits bits = load<Bits>(at(kFieldsAt + word * kStripe, 4)) >> shift;
    if (shift + kFieldBits > 32)
      bits |= load<Bits>(at(kFieldsAt + (word + 1) * kStripe, 4)) << (32 - shift);
    return (Ints)(bits & ((1u << kFieldBits) - 1));
  }

  // Some bytes of kLanes stored blocks, a block to a lane.
  template <int Bytes>
  struct Transposed {
    uint32_t words[(Bytes + 3) / 4][kLanes];

    INLINE Transposed(const uint8_t* const* stored, int offset) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const uint8_t* bytes = stored[lane] + offset;
        UNROLL for (int i = 0; i < Bytes / 4; ++i) words[i][lane] = load<uint32_t>(bytes + 4 * i);
        if constexpr (Bytes % 4) words[Bytes / 4][lane] = load<uint16_t>(bytes + Bytes - 2);
      }
    }

    // From byte `at` on, as far as its word goes.
    INLINE Bits from(int at) const { return load<Bits>(words[at / 4]) >> at % 4 * 8; }

    // Moves integer `index` to the lowest bits. In a run of several, the next three follow by
    // bytes.
    INLINE Bits find(Plane plane, int index) const {
      const int per_byte = 8 / plane.bits;
      const Bits bits = from(index / (plane.run * per_byte) * plane.run + index % plane.run);
      return bits >> index / plane.run % per_byte * plane.bits;
    }
  };

  template <Plane P>
  static INLINE void repack_levels(const uint8_t* const* stored, uint8_t* lines) {
    const Transposed<kLength * P.bits / 8> bytes(stored, P.offset);
    for (int k = 0; k < kLength; k += kBlock, lines += kRunBytes) {
      UNROLL for (int line = 0; line < P.bits; ++line) {
        Bits word{};
        UNROLL for (int i = 0; i < 8 / P.bits; ++i) {
          Bits quad = bytes.find(P, k + 4 * (line * (8 / P.bits) + i));
          if constexpr (P.run == 1) quad = (quad & 15) * 0x00204081;  // four bits to four bytes
          word |= (quad & byte_mask(P.bits)) << i * P.bits;
        }
        store(lines + line * kStripe, P.bits == 8 ? word ^ kByteZero * byte_mask(1) : word);
      }
    }
  }

  static INLINE void repack_fields(const uint8_t* const* stored, uint8_t* lines) {
    constexpr Plane kLow = T.scale_low, kHigh = T.scale_high;
    const Transposed<kFields * kLow.bits / 8> low(stored, kLow.offset);
    Bits fields[kFields], words[(kLevelsAt - kFieldsAt) / kStripe + 1] = {};
    UNROLL for (int i = 0; i < kFields; ++i) {
      if constexpr (kLow.bits == 6) {
        // The first four s and t have a byte each. The others take its top bits, and a nibble.
        const Bits own = low.from(i / 8 * 4 + i % 4), nibble = low.from(8 + i % 4) >> i / 8 * 4;
        fields[i] = i % 8 < 4 ? own & 63 : (own >> 2 & 48) | (nibble & 15);
      } else {
        fields[i] = (low.find(kLow, i) & ((1u << kLow.bits) - 1)) ^ (kLow.bits == 8 ? 128 : 0);
      }
    }
    if constexpr (kHigh.bits) {
      const Transposed<kFields * kHigh.bits / 8> high(stored, kHigh.offset);
      UNROLL for (int i = 0; i < kFields; ++i) {
        fields[i] |= (high.find(kHigh, i) & ((1u << kHigh.bits) - 1)) << kLow.bits;
      }
    }
    UNROLL for (int i = 0; i < kFields; ++i) {
      const int word = i * kFieldBits / 32, shift = i * kFieldBits % 32;
      words[word] |= fields[i] << shift;
      if (shift + kFieldBits > 32) words[word + 1] |= fields[i] >> (32 - shift);
    }
    for (int i = 0; i * kStripe < kLevelsAt - kFieldsAt; ++i) store(lines + i * kStripe, words[i]);
  }
};
