#include "isa.h"

#include <utility>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace stoker {

#define DECLARE_ISA(isa)                                    \
  namespace isa {                                           \
  extern const MatmulKernels matmul;                        \
  extern const LayerKernels layers;                         \
  extern const ProgramKernels program;                      \
  extern const SamplingKernels sampling;                    \
  const Kernels kernels{matmul, layers, program, sampling}; \
  }

DECLARE_ISA(portable)
#ifdef __x86_64__
DECLARE_ISA(avx2)
DECLARE_ISA(avx512)
DECLARE_ISA(avx512_vnni)
DECLARE_ISA(avx512_bf16)
#endif

std::vector<Isa> supported_isas() {
  std::vector<Isa> isas;
#ifdef __x86_64__
  // The builtin also checks that the operating system saves the wide registers.
  unsigned a, b, c, d;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef STOKER_EMULATE_AVX512
  const bool avx512 = avx2, vnni = avx2, bf16 = avx2;
#else
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  const bool bf16 = vnni && __builtin_cpu_supports("avx512bf16");
#endif
  if (bf16) isas.push_back({"avx512_bf16", &avx512_bf16::kernels});
  if (vnni) isas.push_back({"avx512_vnni", &avx512_vnni::kernels});
  // The bfloat16 dot has twice the rate of float32 on AMD's cores, and half of it on Intel's.
  if (bf16 && __builtin_cpu_is("intel")) std::swap(isas[0], isas[1]);
  if (avx512) isas.push_back({"avx512", &avx512::kernels});
  if (avx2) isas.push_back({"avx2", &avx2::kernels});
#endif
  isas.push_back({"portable", &portable::kernels});
  return isas;
}

}  // namespace stoker
