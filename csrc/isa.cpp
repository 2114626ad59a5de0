#include "isa.h"

#include <utility>

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace stoker {

#define DECLARE_ISA(isa)                                          \
  namespace isa {                                                 \
  extern const MatmulKernels matmul;                              \
  extern const LayerKernels layers;                               \
  extern const ProgramKernels program;                            \
  extern const SamplingKernels sampling;                          \
  extern const LoraKernels lora;                                  \
  const Kernels kernels{matmul, layers, program, sampling, lora}; \
  }
#define ISA(isa) \
  Isa { #isa, &isa::kernels }

DECLARE_ISA(portable)

#ifdef __x86_64__

DECLARE_ISA(avx2)
DECLARE_ISA(avx_vnni)
DECLARE_ISA(avx512)
DECLARE_ISA(avx512_vnni)
DECLARE_ISA(avx512_bf16)
DECLARE_ISA(amx)

namespace {

struct Cpuid {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  Cpuid(int leaf, int subleaf) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }
};

// Whether the processor has AMX for bfloat16 and int8, and Linux lets this process use it. It
// refuses if a signal stack is too small for the tiles. Threads and forks inherit the permission.
[[maybe_unused]] bool request_amx() {
#ifdef __linux__
  constexpr unsigned kBf16TileAndInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;  // ARCH_REQ_XCOMP_PERM, and its state.
  return (Cpuid(7, 0).edx & kBf16TileAndInt8) == kBf16TileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

std::vector<Isa> vector_isas() {
  // The builtin also checks that the operating system saves the wide registers.
  const bool avx2 = (Cpuid(1, 0).ecx & bit_F16C) && __builtin_cpu_supports("avx2") &&
                    __builtin_cpu_supports("fma");
#ifdef STOKER_EMULATE
  const bool avx_vnni = avx2, avx512 = avx2, vnni = avx2, bf16 = avx2, amx = avx2;
#else
  const bool avx_vnni = avx2 && (Cpuid(7, 1).eax & 1 << 4);
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  const bool bf16 = vnni && __builtin_cpu_supports("avx512bf16");
  const bool amx = vnni && request_amx();
#endif
  std::vector<Isa> isas;
  if (bf16) isas.push_back(ISA(avx512_bf16));
  if (vnni) isas.push_back(ISA(avx512_vnni));
  // The bfloat16 dot has twice the rate of float32 on AMD's cores, and half of it on Intel's.
  if (bf16 && __builtin_cpu_is("intel")) std::swap(isas[0], isas[1]);
  if (amx) isas.insert(isas.begin(), ISA(amx));
  if (avx512) isas.push_back(ISA(avx512));
  if (avx_vnni) isas.push_back(ISA(avx_vnni));
  if (avx2) isas.push_back(ISA(avx2));
  return isas;
}

}  // namespace

#elif defined(__aarch64__) && (defined(__linux__) || defined(__APPLE__))

DECLARE_ISA(neon_dot)
DECLARE_ISA(neon_i8mm)
DECLARE_ISA(neon_bf16)

namespace {

std::vector<Isa> vector_isas() {
#ifdef __APPLE__
  const auto has = [](const char* name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value;
  };
  const bool dot = has("hw.optional.arm.FEAT_DotProd");
  const bool i8mm = dot && has("hw.optional.arm.FEAT_I8MM");
  const bool bf16 = false;  // Apple's bfloat16 dot is no faster than float32.
#else
  constexpr unsigned long kDot = 1 << 20, kI8mm = 1 << 13, kBf16 = 1 << 14;
  const bool dot = getauxval(AT_HWCAP) & kDot;
  const bool i8mm = dot && (getauxval(AT_HWCAP2) & kI8mm);
  const bool bf16 = i8mm && (getauxval(AT_HWCAP2) & kBf16);
#endif
  std::vector<Isa> isas;
  if (bf16) isas.push_back(ISA(neon_bf16));
  if (i8mm) isas.push_back(ISA(neon_i8mm));
  if (dot) isas.push_back(ISA(neon_dot));
  return isas;
}

}  // namespace

#else

namespace {
std::vector<Isa> vector_isas() { return {}; }
}  // namespace

#endif

std::vector<Isa> supported_isas() {
  std::vector<Isa> isas = vector_isas();
  isas.push_back(ISA(portable));
  return isas;
}

bool processor_reads_in_order() {
#if defined(__x86_64__) && !defined(STOKER_EMULATE)
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f");  // Zen 4 and later.
#else
  return false;
#endif
}

}  // namespace stoker
