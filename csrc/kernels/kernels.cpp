// Compiled once per instruction set, as the table named by FORERUN_KERNELS.
//
// All code sits in an unnamed namespace and uses nothing from std::. Otherwise the linker could
// keep one unit's copy of an inline function for all of them, and run AVX-512 on a processor
// without it.
#include "api.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace forerun {
namespace {
// clang-format off
#include "simd.h"
#include "formats.h"
#ifdef FORERUN_BF16
#include "compressed.h"
#else
// Without the bf16 dot product a few rows are bound by arithmetic, which compression would add to.
using CompressedBf16 = Bf16;
#endif
#include "block_layout.h"
#include "groups.h"
#include "blocks.h"
#include "quantized.h"
#include "matmul.h"
#include "pages.h"
#include "attention.h"
#include "recurrent.h"
#include "rowwise.h"
// clang-format on

int32_t read(const uint8_t* data, size_t bytes, int streams, size_t prefetch) {
  const size_t run = bytes / streams / 64 * 64;
  Ints seen{};
  for (size_t at = 0; at < run; at += 64) {
    for (const uint8_t* line = data + at; line < data + streams * run; line += run) {
      if (prefetch) prefetch_line(line + prefetch);
      UNROLL for (size_t i = 0; i < 64; i += sizeof seen) seen |= load<Ints>(line + i);
    }
  }
  int32_t any = 0;
  for (int lane = 0; lane < kLanes; ++lane) any |= seen[lane];
  return any;
}

// Calls itself with one more index, until it has those of all block types.
template <int... Index>
constexpr Kernels all_kernels() {
  if constexpr (sizeof...(Index) < kBlockTypeCount) {
    return all_kernels<Index..., sizeof...(Index)>();
  } else {
    return {{format_kernels<F32>(), format_kernels<F16>(), format_kernels<Bf16>(),
             format_kernels<CompressedBf16>(), format_kernels<Int8>(), format_kernels<Int4>(),
             format_kernels<Quantized<kBlockType<Index>>>()...},
            store_slot,
            attend,
            merge_parts,
            convolve,
            delta_step,
            kRowKernels,
            rotate,
            top_k,
            log_sum_exp,
            read};
  }
}

}  // namespace

extern const Kernels FORERUN_KERNELS;
constinit const Kernels FORERUN_KERNELS = all_kernels();

}  // namespace forerun
