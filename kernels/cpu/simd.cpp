#include "kernels/cpu/simd.h"

#include <algorithm>
#include <cmath>
#include <limits>

// Arrays of vectors need a size known when compiling, which SVE's lack; its processors also have NEON.
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
#define HWY_TARGET_INCLUDE "kernels/cpu/simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace troupe::kernels::cpu::HWY_NAMESPACE {
namespace {

// Each builds on those before it.
// clang-format off
#include "kernels/cpu/simd_rows.h"
#include "kernels/cpu/simd_products.h"
#include "kernels/cpu/simd_packed.h"
#include "kernels/cpu/simd_attention.h"
// clang-format on

}  // namespace

// Constant, so that no code for this instruction set runs before it is known to be supported.
constexpr Simd kSimd = {.target = HWY_TARGET,
                        .lanes = kLanes,
                        .interleave = interleave,
                        .multiply_strip = multiply_strip,
                        .multiply_nf4 = multiply_packed<Nf4Codes>,
                        .multiply_fp8 = multiply_packed<Fp8Codes>,
                        .shrink = shrink,
                        .expand = expand,
                        .attend = attend<kMaxQueries>,
                        .store_kv = store_kv,
                        .scale_and_shift = scale_and_shift,
                        .normalize = normalize,
                        .rotate = rotate,
                        .activate = activate,
                        .soft_cap = soft_cap,
                        .largest = largest,
                        .exponentiate = exponentiate};

}  // namespace troupe::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe::kernels::cpu {

std::vector<const Simd*> supported_simd() {
  const Simd* built[] = {HWY_CHOOSE_AVX3(kSimd), HWY_CHOOSE_AVX2(kSimd), HWY_CHOOSE_SSE4(kSimd),
                         HWY_CHOOSE_NEON(kSimd)};
  const Simd* baseline = &HWY_STATIC_DISPATCH(kSimd);
  std::vector<const Simd*> supported;
  for (const Simd* simd : built) {
    if (simd && simd != baseline && (hwy::SupportedTargets() & simd->target)) supported.push_back(simd);
  }
  supported.push_back(baseline);
  return supported;
}

const char* name_of(const Simd& simd) { return hwy::TargetName(simd.target); }

}  // namespace troupe::kernels::cpu
#endif
