#pragma once

#include <cublasLt.h>

#include <map>

#include "kernels/bf16.h"
#include "kernels/cuda/handles.h"

namespace troupe::kernels::cuda {

// out[rows, outputs] = in[rows, inputs] * weight[outputs, inputs]', all row-major.
struct Product {
  int rows;
  int inputs;
  int outputs;
  int out_stride;
  cudaDataType_t out_type;
  auto operator<=>(const Product&) const = default;
};

// The base model's products, by cuBLASLt. They share a workspace, so they must all run on one stream.
class Matmul {
 public:
  Matmul();

  // The three arrays are aligned to 256 bytes.
  void run(const Product& product, const Bf16* in, const Bf16* weight, void* out, cudaStream_t stream);

 private:
  using Layout = Handle<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
  struct Recipe {
    Layout weight;
    Layout in;
    Layout out;
    cublasLtMatmulAlgo_t algorithm;
  };

  Recipe make_recipe(const Product& product) const;

  DeviceArray<std::byte> workspace_;
  Handle<cublasLtHandle_t, cublasLtDestroy> library_;
  Handle<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> operation_;
  Handle<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> preference_;
  std::map<Product, Recipe> recipes_;
};

}  // namespace troupe::kernels::cuda
