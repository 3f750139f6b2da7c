#include "dispatch.h"

#include <algorithm>

#include "support.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace forerun {

extern const Kernels kernels_portable, kernels_avx2, kernels_avx_vnni, kernels_avx512,
    kernels_avx512_vnni, kernels_avx512_bf16, kernels_neon, kernels_neon_dot, kernels_neon_i8mm;
Kernels kernels_amx();

namespace {

#if defined(__x86_64__)
// `__builtin_cpu_supports` needs a part of Clang's runtime that a Windows build does not link.
struct Cpuid {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  Cpuid(unsigned leaf, unsigned part) { __get_cpuid_count(leaf, part, &eax, &ebx, &ecx, &edx); }
};

bool has_all(unsigned word, unsigned bits) { return (word & bits) == bits; }

constexpr unsigned kAvxState = 0x6, kAvx512State = 0xe0;

// The kinds of register that the system saves for a thread.
unsigned saved_state() {
  if (!(Cpuid(1, 0).ecx & bit_OSXSAVE)) return 0;
  unsigned state;
  asm volatile("xgetbv" : "=a"(state) : "c"(0) : "edx");
#ifdef __APPLE__
  state |= kAvx512State;  // macOS turns it on for a thread at the first use
#endif
  return state;
}

#ifdef FORERUN_HAS_AMX
constexpr int kTileData = 18;  // among the kinds of state that Linux saves for a thread

bool has_amx() {
  constexpr unsigned kBf16AndTiles = 1 << 22 | 1 << 24;
  constexpr int kGetSupported = 0x1021;
  uint64_t supported = 0;
  return has_all(Cpuid(7, 0).edx, kBf16AndTiles) &&
         syscall(SYS_arch_prctl, kGetSupported, &supported) == 0 && supported >> kTileData & 1;
}
#endif
#elif defined(__aarch64__)
// Takes the feature's name on macOS, and its word and bit on Linux.
bool has_feature([[maybe_unused]] const char* name, [[maybe_unused]] int word,
                 [[maybe_unused]] int bit) {
#if defined(__linux__)
  return getauxval(word == 1 ? AT_HWCAP : AT_HWCAP2) >> bit & 1;
#elif defined(__APPLE__)
  int found = 0;
  size_t size = sizeof found;
  return sysctlbyname(name, &found, &size, nullptr, 0) == 0 && found;
#else
  return false;
#endif
}
#endif

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  const Cpuid extended(7, 0);
  const bool avx2 = has_all(saved_state(), kAvxState) && extended.ebx & bit_AVX2 &&
                    has_all(Cpuid(1, 0).ecx, bit_AVX | bit_FMA | bit_F16C);
  const bool avx512 =
      avx2 && has_all(saved_state(), kAvx512State) &&
      has_all(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512VL | bit_AVX512DQ);
  const bool vnni = avx512 && extended.ecx & bit_AVX512VNNI;
#ifdef FORERUN_HAS_AMX
  if (vnni && has_amx()) {
    static const Kernels amx = kernels_amx();
    sets.push_back({"amx", &amx});
  }
#endif
  if (vnni && Cpuid(7, 1).eax & bit_AVX512BF16) {
    sets.push_back({"avx512_bf16", &kernels_avx512_bf16});
  }
  if (vnni) sets.push_back({"avx512_vnni", &kernels_avx512_vnni});
  if (avx512) sets.push_back({"avx512", &kernels_avx512});
#ifdef FORERUN_HAS_AVX_VNNI
  if (avx2 && Cpuid(7, 1).eax >> 4 & 1) sets.push_back({"avx_vnni", &kernels_avx_vnni});
#endif
  if (avx2) sets.push_back({"avx2", &kernels_avx2});
#elif defined(__aarch64__)
  const bool dot = has_feature("hw.optional.arm.FEAT_DotProd", 1, 20);
#ifdef FORERUN_HAS_NEON_I8MM
  if (dot && has_feature("hw.optional.arm.FEAT_I8MM", 2, 13)) {
    sets.push_back({"neon_i8mm", &kernels_neon_i8mm});
  }
#endif
  if (dot) sets.push_back({"neon_dot", &kernels_neon_dot});
  sets.push_back({"neon", &kernels_neon});
#endif
  sets.push_back({"portable", &kernels_portable});
  return sets;
}

}  // namespace

#if defined(__x86_64__)
const bool prefetches_near = (Cpuid(1, 0).eax >> 20 & 0xff) >= 0xb;  // the family of AMD's Zen 5
#endif

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = detect();
  return sets;
}

const Kernels& kernels_named(const std::string& name) {
  const auto found = std::ranges::find(instruction_sets(), name, &InstructionSet::name);
  require(found != instruction_sets().end(), "this processor cannot run those kernels");
#ifdef FORERUN_HAS_AMX
  // Only now, since the whole process then needs larger signal stacks.
  constexpr int kRequestPermission = 0x1023;
  require(name != "amx" || syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0,
          "Linux does not let this process use AMX");
#endif
  return *found->kernels;
}

bool is_intel() {
#if defined(__x86_64__)
  return Cpuid(0, 0).ebx == signature_INTEL_ebx;
#else
  return false;
#endif
}

}  // namespace forerun
