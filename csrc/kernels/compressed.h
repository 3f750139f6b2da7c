// bf16 weights in 78% of the bytes, with nothing lost.
//
// A weight's high byte is its sign and most of its exponent, and a block's 512 weights have only
// about 12 different ones. So each is stored as a 4-bit index into the block's table of 16, and the
// rarest of any more as exceptions. Matmuls rebuild the weights in registers, on ports that the
// dot products leave idle, and give the same bits as Bf16.
#pragma once

struct CompressedBf16 : Bf16Inputs {
  static constexpr int kTable = 16;
  static constexpr int kExceptions = 5;
  static constexpr int kLines = kBlock * kPanel / 64;  // of low bytes; each makes two of Bf16's

  // In the order of reading: a jump to the end and back upsets the processor's own prefetcher.
  struct Block {
    uint8_t table[kTable];
    uint16_t exception_offsets[kExceptions];  // in Bf16's block
    uint8_t exception_bytes[kExceptions];
    uint8_t exceptions;
    struct {
      uint8_t codes[64];  // the low nibbles go with low[0], and the high ones with low[1]
      uint8_t low[2][64];
    } runs[kLines / 2];
  };
  static constexpr int kBytes = sizeof(Block);

  static constexpr auto peak = Bf16::peak;

  static INLINE __m512i high_bytes(const Block& block, int run, int half) {
    const Bits codes = load<Bits>(block.runs[run].codes) >> 4 * half & 0x0f0f0f0f;
    return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(block.table)), (__m512i)codes);
  }

  static INLINE Ints join(const uint8_t* low, __m512i high, int second) {
    return (Ints)(second ? _mm512_unpackhi_epi8(load<__m512i>(low), high)
                         : _mm512_unpacklo_epi8(load<__m512i>(low), high));
  }

  // Writes the block as Bf16 has it.
  static INLINE void expand(const Block& block, uint8_t* plain) {
    for (int line = 0; line < kLines; ++line) {
      const __m512i high = high_bytes(block, line / 2, line % 2);
      const uint8_t* low = block.runs[line / 2].low[line % 2];
      store(plain + line * 128, join(low, high, 0));
      store(plain + line * 128 + 64, join(low, high, 1));
    }
    for (int i = 0; i < block.exceptions; ++i) {
      plain[block.exception_offsets[i]] = block.exception_bytes[i];
    }
  }

  // The different high bytes of a block, and how often each comes.
  struct Census {
    static constexpr int kMost = kTable + kExceptions;
    uint8_t bytes[kMost] = {};
    int counts[kMost] = {};
    int size = 0;

    bool take(const uint8_t (&high)[kLines][64]) {
      uint64_t counted[kLines] = {};
      for (int line = 0; line < kLines; ++line) {
        for (; ~counted[line]; ++size) {
          if (size == kMost) return false;
          bytes[size] = high[line][__builtin_ctzll(~counted[line])];
          UNROLL for (int i = 0; i < kLines; ++i) {
            const uint64_t found = places_of(bytes[size], high[i]);
            counted[i] |= found;
            counts[size] += __builtin_popcountll(found);
          }
        }
      }
      return true;
    }

    uint8_t remove_rarest() {
      int rarest = 0;
      for (int i = 1; i < size; ++i) rarest = counts[i] < counts[rarest] ? i : rarest;
      const uint8_t removed = bytes[rarest];
      bytes[rarest] = bytes[--size];
      counts[rarest] = counts[size];
      return removed;
    }
  };

  static INLINE uint64_t places_of(uint8_t byte, const uint8_t* line) {
    return _mm512_cmpeq_epi8_mask(load<__m512i>(line), _mm512_set1_epi8(char(byte)));
  }

  static bool pack(const float* values, uint8_t* bytes) {
    Block& block = *reinterpret_cast<Block*>(bytes);
    uint8_t plain[Bf16::kBytes], high[kLines][64];
    Bf16::pack(values, plain);
    for (int line = 0; line < kLines; ++line) {
      const Bits a = load<Bits>(plain + line * 128), b = load<Bits>(plain + line * 128 + 64);
      const auto split = LAMBDA(int shift) {
        return _mm512_packus_epi16((__m512i)(a >> shift & 0xff00ff),
                                   (__m512i)(b >> shift & 0xff00ff));
      };
      store(block.runs[line / 2].low[line % 2], split(0));
      store(high[line], split(8));
    }

    Census census;
    if (!census.take(high)) return false;
    for (block.exceptions = 0; census.size > kTable;) {
      const uint8_t rare = census.remove_rarest();
      for (int offset = 1; offset < Bf16::kBytes; offset += 2) {
        if (plain[offset] != rare) continue;
        if (block.exceptions == kExceptions) return false;
        block.exception_offsets[block.exceptions] = uint16_t(offset);
        block.exception_bytes[block.exceptions++] = rare;
      }
    }
    __builtin_memcpy(block.table, census.bytes, kTable);

    __m512i codes[kLines] = {};
    for (int code = 0; code < census.size; ++code) {
      UNROLL for (int line = 0; line < kLines; ++line) {
        codes[line] = _mm512_mask_set1_epi8(codes[line], places_of(block.table[code], high[line]),
                                            char(code));
      }
    }
    UNROLL for (int run = 0; run < kLines / 2; ++run) {
      store(block.runs[run].codes, (Bits)codes[2 * run] | (Bits)codes[2 * run + 1] << 4);
    }
    return true;
  }

  static void unpack(const uint8_t* block, int lane, float* values) {
    uint8_t plain[Bf16::kBytes];
    expand(*reinterpret_cast<const Block*>(block), plain);
    Bf16::unpack(plain, lane, values);
  }

  template <int R, int V>
  static INLINE void accumulate(Floats (&sums)[R][V], const Blocks<V>& w, const Input* in) {
    const auto block = LAMBDA(int v)->const Block& {
      return *reinterpret_cast<const Block*>(w.at(v, 0, 0));
    };
    int exceptions = 0;
    UNROLL for (int v = 0; v < V; ++v) exceptions |= block(v).exceptions;
    if (__builtin_expect(exceptions, 0)) {
      uint8_t plain[V * Bf16::kBytes];
      for (int v = 0; v < V; ++v) expand(block(v), plain + v * Bf16::kBytes);
      return Bf16::accumulate(sums, Blocks<V>{{plain, Bf16::kBytes}, plain, 0}, in);
    }
    _Pragma("GCC unroll 1") for (int run = 0; run < kLines / 2; ++run) {
      UNROLL for (int half = 0; half < 2; ++half) {
        __m512i high[V];
        UNROLL for (int v = 0; v < V; ++v) high[v] = high_bytes(block(v), run, half);
        UNROLL for (int second = 0; second < 2; ++second) {
          const int pair = 2 * half + second;
          if (pair < 3) w.prefetch(3 * run + pair);
          outer_product(
              sums, LAMBDA(int v) { return join(block(v).runs[run].low[half], high[v], second); },
              LAMBDA(int r) { return splat_word(in[r].x + 8 * run + 2 * pair); },
              LAMBDA(Floats & sum, Ints a, Ints b) { add_bf16_pairs(sum, a, b); });
        }
      }
    }
    w.prefetch(kBytes / 64);
  }
};
