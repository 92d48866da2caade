// Which of our instruction sets this processor runs. It is compiled for any x86-64, or any Arm.
#include <cstdint>

#include "compiler.h"

#if defined(__aarch64__) && defined(__APPLE__)

#include <sys/sysctl.h>

static bool has(const char* feature) {
  int32_t present = 0;
  size_t size = sizeof present;
  return sysctlbyname(feature, &present, &size, nullptr, 0) == 0 && present;
}

EXPORT bool runs_dotprod() { return true; }  // as all of Apple's Macs do
EXPORT bool runs_i8mm() { return has("hw.optional.arm.FEAT_I8MM"); }

#elif defined(__aarch64__) && defined(_WIN32)

#include <windows.h>

// Older SDKs lack these: PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE, and the same with I8MM.
constexpr DWORD DOTPROD = 43, I8MM = 66;

EXPORT bool runs_dotprod() { return IsProcessorFeaturePresent(DOTPROD); }
EXPORT bool runs_i8mm() { return runs_dotprod() && IsProcessorFeaturePresent(I8MM); }

#elif defined(__aarch64__)

#include <sys/auxv.h>

// Older C libraries lack these: HWCAP_ASIMDDP and HWCAP2_I8MM.
constexpr unsigned long DOTPROD = 1 << 20, I8MM = 1 << 13;

EXPORT bool runs_dotprod() { return getauxval(AT_HWCAP) & DOTPROD; }
EXPORT bool runs_i8mm() { return runs_dotprod() && getauxval(AT_HWCAP2) & I8MM; }

#else

#ifndef GNU_SYNTAX
#include <intrin.h>
#else
#include <cpuid.h>
#endif

namespace {

struct Leaf {
  uint32_t a = 0, b = 0, c = 0, d = 0;
};

#ifndef GNU_SYNTAX
Leaf cpuid(int leaf, int subleaf) {
  int r[4];
  __cpuidex(r, leaf, subleaf);
  return {uint32_t(r[0]), uint32_t(r[1]), uint32_t(r[2]), uint32_t(r[3])};
}
uint32_t saved_registers() { return uint32_t(_xgetbv(0)); }
#else
Leaf cpuid(int leaf, int subleaf) {
  Leaf r;
  __cpuid_count(leaf, subleaf, r.a, r.b, r.c, r.d);
  return r;
}
uint32_t saved_registers() {
  uint32_t low;
  asm volatile("xgetbv" : "=a"(low) : "c"(0) : "edx");
  return low;
}
#endif

template <class... Bits>
bool has(uint32_t word, Bits... bits) {
  return ((word >> bits & 1) && ...);
}

bool avx2() {
  return cpuid(0, 0).a >= 7 && has(cpuid(1, 0).c, 12, 27, 28, 29) &&  // FMA, OSXSAVE, AVX, F16C
         has(saved_registers(), 1, 2) && has(cpuid(7, 0).b, 5);
}

}  // namespace

EXPORT bool runs_avx2() { return avx2(); }

EXPORT bool runs_avxvnni() { return avx2() && cpuid(7, 0).a >= 1 && has(cpuid(7, 1).a, 4); }

EXPORT bool runs_avx512bw() {
  return avx2() && has(saved_registers(), 5, 6, 7) &&
         has(cpuid(7, 0).b, 16, 17, 30, 31);  // F, DQ, BW, VL
}

EXPORT bool runs_avx512() { return runs_avx512bw() && has(cpuid(7, 0).c, 11); }  // VNNI

#endif
