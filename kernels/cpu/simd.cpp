#include "kernels/cpu/simd.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "kernels/cpu/processor.h"

// Arrays of vectors need a size known when compiling, which SVE's lack; its processors also have NEON.
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
#define HWY_TARGET_INCLUDE "kernels/cpu/simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace troupe::kernels::cpu::HWY_NAMESPACE {
namespace {

#include "kernels/cpu/simd/all.h"

constexpr const char* kName = HWY_TARGET == HWY_AVX3   ? "AVX3"
                              : HWY_TARGET == HWY_AVX2 ? "AVX2"
                              : HWY_TARGET == HWY_SSE4 ? "SSE4"
                              : HWY_TARGET == HWY_NEON ? "NEON"
                                                       : "SCALAR";
constexpr Simd kSimd = simd_of<VectorUnit<FloatArithmetic>>(kName);

#if HWY_TARGET == HWY_AVX3
#include "kernels/cpu/simd/tile_unit.h"
#include "kernels/cpu/simd/x86.h"

constexpr Simd kBf16 = simd_of<VectorUnit<Bf16Arithmetic<Bf16Instructions>>>("AVX512_BF16");
constexpr Simd kAmx = simd_of<TileUnit<AmxTiles, Bf16Arithmetic<Bf16Instructions>>>("AMX");
#endif

}  // namespace
}  // namespace troupe::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe::kernels::cpu {

std::vector<const Simd*> supported_simd() {
  std::vector<const Simd*> supported;
  const auto add = [&](int64_t target, const Simd* simd) {
    if (simd && (hwy::SupportedTargets() & target) && target != HWY_STATIC_TARGET) supported.push_back(simd);
  };
  add(HWY_AVX3, HWY_CHOOSE_AVX3(kSimd));
  add(HWY_AVX2, HWY_CHOOSE_AVX2(kSimd));
  add(HWY_SSE4, HWY_CHOOSE_SSE4(kSimd));
  add(HWY_NEON, HWY_CHOOSE_NEON(kSimd));
  supported.push_back(&HWY_STATIC_DISPATCH(kSimd));

#if HWY_TARGETS & HWY_AVX3
  if (supported.front() != &N_AVX3::kSimd) return supported;
  const MatrixInstructions has = matrix_instructions();
  if (has.bf16) supported.insert(supported.begin() + (has.bf16_beats_fp32 ? 0 : 1), &N_AVX3::kBf16);
  if (has.bf16 && has.amx) supported.insert(supported.begin(), &N_AVX3::kAmx);
#endif
  return supported;
}

}  // namespace troupe::kernels::cpu
#endif
