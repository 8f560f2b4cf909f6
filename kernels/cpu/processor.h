#pragma once

namespace troupe::kernels::cpu {

// What this processor has beyond the instruction sets that Highway detects.
struct MatrixInstructions {
  bool bf16 = false;  // AVX-512 BF16
  bool bf16_beats_fp32 = false;
  bool amx = false;  // and the kernel lets this process use it
};

MatrixInstructions matrix_instructions();

}  // namespace troupe::kernels::cpu
