// The formats that use the bf16 dot product. For all else, that processor runs VNNI's kernels.
// As in kernels.cpp, nothing here may be shared with another unit.
#include <immintrin.h>

#include "api.h"

namespace forerun {
namespace {
// clang-format off
#include "simd.h"
#include "formats.h"
#include "compressed.h"
#include "matmul.h"
// clang-format on
}  // namespace

extern const FormatKernels bf16_dot, compressed_bf16_dot;
constinit const FormatKernels bf16_dot = format_kernels<Bf16>();
constinit const FormatKernels compressed_bf16_dot = format_kernels<CompressedBf16>();

}  // namespace forerun
