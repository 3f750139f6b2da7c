#include "dispatch.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace forerun {

extern const Kernels kernels_portable, kernels_avx2, kernels_avx512, kernels_avx512_vnni,
    kernels_neon, kernels_neon_dot;
extern const FormatKernels bf16_dot, compressed_bf16_dot;

namespace {

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  // The builtin also checks that the system saves the registers.
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  const bool bf16 = vnni && __builtin_cpu_supports("avx512bf16");
  if (bf16) {
    static Kernels kernels = kernels_avx512_vnni;
    kernels.formats[int(Format::bf16)] = bf16_dot;
    kernels.formats[int(Format::compressed_bf16)] = compressed_bf16_dot;
    sets.push_back({"avx512_bf16", &kernels});
  }
  if (vnni) sets.push_back({"avx512_vnni", &kernels_avx512_vnni});
  if (avx512) sets.push_back({"avx512", &kernels_avx512});
  if (avx2) sets.push_back({"avx2", &kernels_avx2});
#elif defined(__aarch64__)
#if defined(__linux__)
  const bool dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
  const bool dot = true;  // every Apple processor that runs macOS
#else
  const bool dot = false;
#endif
  if (dot) sets.push_back({"neon_dot", &kernels_neon_dot});
  sets.push_back({"neon", &kernels_neon});
#endif
  sets.push_back({"portable", &kernels_portable});
  return sets;
}

}  // namespace

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = detect();
  return sets;
}

bool is_intel() {
#if defined(__x86_64__)
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

}  // namespace forerun
