// GGUF's types of quantised block, as data. One kernel (blocks.h) serves them all.
//
// Each stores a small integer, the level, per weight, and a scale and maybe a minimum per group:
//
//   weight = d * (s - scale_zero) * ((table ? table[level] : level) - zero) + m * t
//
// d and m are floats, one to a block. s and t are small integers, one to a group. A block of only
// one group has s = t = 1, and a block of several subtracts its m * t.
#pragma once

#include <cstdint>

namespace forerun {

// Where a stored block keeps some bits of each of a list of integers. The first `run` integers are
// in the lowest bits of `run` bytes, the next `run` in the bits above, and so on into further runs.
struct Plane {
  int offset = 0;
  int bits = 0;
  int run = 1;
};

enum class Scale { f16, bf16, power_of_two };

struct BlockType {
  const char* name;
  int length;  // in weights
  int bytes;
  int group = 32;
  Plane low, high = {};  // of the levels
  int zero = 0;
  const int8_t* table = nullptr;
  Scale kind = Scale::f16;
  int d = 0, m = -1;                      // their offsets; -1 is none
  Plane scale_low = {}, scale_high = {};  // of every s, and then every t
  int scale_zero = 0;
};

constexpr int8_t kNonLinear[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                   1,    13,   25,  38,  53,  69,  89,  113};
// Twice the values of a 4-bit float, plus the type's zero.
constexpr int8_t kFp4[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// Eight bits are a signed byte. Six are Q4_K's own packing, which block_layout.h knows.
// clang-format off
constexpr BlockType kBlockTypes[] = {
    {.name = "Q8_0", .length = 32, .bytes = 34, .low = {2, 8, 32}, .zero = 128},
    {.name = "Q4_0", .length = 32, .bytes = 18, .low = {2, 4, 16}, .zero = 8},
    {.name = "Q4_1", .length = 32, .bytes = 20, .low = {4, 4, 16}, .m = 2},
    {.name = "Q5_0", .length = 32, .bytes = 22, .low = {6, 4, 16}, .high = {2, 1, 1}, .zero = 16},
    {.name = "Q5_1", .length = 32, .bytes = 24, .low = {8, 4, 16}, .high = {4, 1, 1}, .m = 2},
    {.name = "Q2_K", .length = 256, .bytes = 84, .group = 16, .low = {16, 2, 32},
     .d = 80, .m = 82, .scale_low = {0, 4, 16}},
    {.name = "Q3_K", .length = 256, .bytes = 110, .group = 16, .low = {32, 2, 32},
     .high = {0, 1, 32}, .zero = 4,
     .d = 108, .scale_low = {96, 4, 8}, .scale_high = {104, 2, 4}, .scale_zero = 32},
    {.name = "Q4_K", .length = 256, .bytes = 144, .low = {16, 4, 32}, .m = 2, .scale_low = {4, 6}},
    {.name = "Q5_K", .length = 256, .bytes = 176, .low = {48, 4, 32}, .high = {16, 1, 32},
     .m = 2, .scale_low = {4, 6}},
    {.name = "Q6_K", .length = 256, .bytes = 210, .group = 16, .low = {0, 4, 64},
     .high = {128, 2, 32}, .zero = 32, .d = 208, .scale_low = {192, 8, 16}, .scale_zero = 128},
    {.name = "IQ4_NL", .length = 32, .bytes = 18, .low = {2, 4, 16}, .table = kNonLinear},
    {.name = "IQ4_XS", .length = 256, .bytes = 136, .low = {8, 4, 16}, .table = kNonLinear,
     .scale_low = {4, 4, 1}, .scale_high = {2, 2, 1}, .scale_zero = 32},
    {.name = "MXFP4", .length = 32, .bytes = 17, .low = {1, 4, 16}, .zero = 12, .table = kFp4,
     .kind = Scale::power_of_two},
};
// clang-format on
constexpr int kBlockTypeCount = sizeof kBlockTypes / sizeof kBlockTypes[0];
constexpr int kLongestBlock = 256;

}  // namespace forerun
