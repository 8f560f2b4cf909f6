#include "kernels/cpu/processor.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace troupe::kernels::cpu {

MatrixInstructions matrix_instructions() {
  MatrixInstructions has;
#if defined(__x86_64__)
  has.bf16 = __builtin_cpu_supports("avx512bf16");
  // It doubles Zen 4's rate. On Intel's processors it is reported to be slower than fp32.
  has.bf16_beats_fp32 = __builtin_cpu_is("amd");

  constexpr unsigned kAmxBf16AndTiles = 1U << 22 | 1U << 24;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
  // Linux keeps the tile registers' 8 KiB only for a process that has asked for them.
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
  has.amx = (edx & kAmxBf16AndTiles) == kAmxBf16AndTiles &&
            syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#endif
  return has;
}

}  // namespace troupe::kernels::cpu
