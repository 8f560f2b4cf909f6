// D = op(A) * B on column-major matrices, as cuBLASLt's manual defines it.

#include <cublasLt.h>

#include <cstring>
#include <numeric>
#include <vector>

#include "kernels/bf16.h"

struct EmulatedLibrary {};

struct EmulatedOperation {
  int32_t transpose_a = CUBLAS_OP_N;
};

struct EmulatedLayout {
  cudaDataType_t type;
  uint64_t rows;
  uint64_t columns;
  uint64_t stride;
};

namespace {

using troupe::kernels::Bf16;

template <class T>
cublasStatus_t make_object(T** result, T value = {}) {
  *result = new T(value);
  return CUBLAS_STATUS_SUCCESS;
}

template <class T>
cublasStatus_t drop_object(T* object) {
  delete object;
  return CUBLAS_STATUS_SUCCESS;
}

// Only the transposed form is written out. Tensor cores want sizes and strides in multiples of 16 bytes.
bool is_supported(const EmulatedOperation& operation, const EmulatedLayout& a, const EmulatedLayout& b,
                  const EmulatedLayout& d) {
  const auto is_sound = [](const EmulatedLayout& m) {
    return m.stride >= m.rows && m.stride % 8 == 0 && m.rows % 8 == 0;
  };
  return operation.transpose_a == CUBLAS_OP_T && a.type == CUDA_R_16BF && b.type == CUDA_R_16BF &&
         a.rows == b.rows && d.rows == a.columns && d.columns == b.columns && d.columns > 0 && is_sound(a) &&
         is_sound(b) && is_sound(d);
}

std::vector<float> widen(const void* matrix, const EmulatedLayout& layout) {
  std::vector<float> values(layout.rows * layout.columns);
  for (size_t column = 0; column < layout.columns; ++column) {
    const Bf16* from = static_cast<const Bf16*>(matrix) + column * layout.stride;
    for (size_t row = 0; row < layout.rows; ++row) values[column * layout.rows + row] = to_float(from[row]);
  }
  return values;
}

// In eight sums, which the compiler can vectorise.
float dot(const float* a, const float* b, size_t count) {
  float sums[8] = {};
  for (size_t first = 0; first < count; first += 8) {
    for (size_t i = 0; i < 8; ++i) sums[i] += a[first + i] * b[first + i];
  }
  return std::accumulate(sums, sums + 8, 0.0F);
}

}  // namespace

const char* cublasLtGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_SUPPORTED ? "not supported" : "invalid value";
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* library) { return make_object(library); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t library) { return drop_object(library); }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation, cublasComputeType_t,
                                        cudaDataType_t) {
  return make_object(operation);
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) { return drop_object(operation); }

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t,
                                              const void* value, size_t bytes) {
  if (bytes != sizeof operation->transpose_a) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(&operation->transpose_a, value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType_t type, uint64_t rows,
                                          uint64_t columns, int64_t stride) {
  return make_object(layout, {type, rows, columns, static_cast<uint64_t>(stride)});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return drop_object(layout); }

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return make_object(preference);
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return drop_object(preference);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void*, size_t bytes) {
  const size_t expected = attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES ? 8 : 4;
  return bytes == expected ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t*, int* found) {
  *found = is_supported(*operation, *a, *b, *d) ? 1 : 0;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t operation, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void*,
                              cublasLtMatrixLayout_t, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t*, void*, size_t, cudaStream_t stream) {
  const auto is_aligned = [](const void* address) { return reinterpret_cast<uintptr_t>(address) % 256 == 0; };
  if (!is_supported(*operation, *a_layout, *b_layout, *d_layout) || !is_aligned(a) || !is_aligned(b) ||
      !is_aligned(d) || *static_cast<const float*>(alpha) != 1 || *static_cast<const float*>(beta) != 0) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  const auto multiply = [a, b, d, left = *a_layout, right = *b_layout, out = *d_layout] {
    const std::vector<float> left_values = widen(a, left);
    const std::vector<float> right_values = widen(b, right);
    for (size_t column = 0; column < out.columns; ++column) {
      for (size_t row = 0; row < out.rows; ++row) {
        const float sum = dot(&left_values[row * left.rows], &right_values[column * right.rows], left.rows);
        if (out.type == CUDA_R_32F) {
          static_cast<float*>(d)[column * out.stride + row] = sum;
        } else {
          static_cast<Bf16*>(d)[column * out.stride + row] = troupe::kernels::to_bf16(sum);
        }
      }
    }
  };
  return troupe::emulator::enqueue(stream, multiply) == cudaSuccess ? CUBLAS_STATUS_SUCCESS
                                                                    : CUBLAS_STATUS_INVALID_VALUE;
}
