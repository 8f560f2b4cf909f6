// Part of simd.cpp: the inner loops. It is included inside a namespace, once for each of Highway's targets,
// after simd.h, <algorithm>, <cmath>, <cstring>, <limits> and <numeric>.

// Each builds on those before it.
// clang-format off
#include "kernels/cpu/simd/rows.h"
#include "kernels/cpu/simd/arithmetic.h"
#include "kernels/cpu/simd/columns.h"
#include "kernels/cpu/simd/vector_unit.h"
#include "kernels/cpu/simd/products.h"
#include "kernels/cpu/simd/codes.h"
#include "kernels/cpu/simd/integers.h"
#include "kernels/cpu/simd/packed.h"
#include "kernels/cpu/simd/attention.h"
#include "kernels/cpu/simd/recurrence.h"
// clang-format on

// `Unit` is a VectorUnit or a TileUnit. The table is a constant, so that no code for an instruction set runs
// before it is known to be supported.
template <class Unit>
constexpr Simd simd_of(const char* name) {
  return {.name = name,
          .lanes = kLanes,
          .operand_bytes = sizeof(typename Unit::Operand),
          .operands = Unit::Arithmetic::operands,
          .multiply = multiply<Unit>,
          .multiply_packed = multiply_packed<Unit>,
          .integer_operands = Unit::kReadsRegisters ? integer_operands : nullptr,
          .shrink = Unit::shrink,
          .store_kv = store_kv,
          .store_fp8_kv = store_fp8_kv,
          .widen_kv = widen_kv,
          .attend_span = attend_span<Unit>,
          .merge_spans = merge_spans,
          .scale = scale,
          .scale_and_shift = scale_and_shift,
          .normalize = normalize,
          .rotate = rotate,
          .activate = activate,
          .soft_cap = soft_cap,
          .apply_gates = apply_gates,
          .activate_clamped = activate_clamped,
          .add_scaled = add_scaled,
          .convolve = convolve,
          .delta_rule = delta_rule,
          .largest = largest,
          .exponentiate = exponentiate};
}
