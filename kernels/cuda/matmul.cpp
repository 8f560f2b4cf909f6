#include "kernels/cuda/matmul.h"

#include <stdexcept>
#include <string>

#include "kernels/cuda/capacity.h"

namespace troupe::kernels::cuda {
namespace {

void check_blas(cublasStatus_t status, const char* doing) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error(std::string("cuBLASLt failed while ") + doing + ": " +
                           cublasLtGetStatusString(status));
}

// Calls one of the library's create functions, whose first parameter is the result.
template <class Owner, class Create, class... Args>
Owner create_with(Create create, Args... args) {
  typename Owner::pointer object = nullptr;
  check_blas(create(&object, args...), "setting up");
  return Owner(object);
}

}  // namespace

Matmul::Matmul()
    : workspace_(allocate_device(kMatmulWorkspaceBytes)),
      library_(create_with<decltype(library_)>(cublasLtCreate)),
      operation_(create_with<decltype(operation_)>(cublasLtMatmulDescCreate, CUBLAS_COMPUTE_32F, CUDA_R_32F)),
      preference_(create_with<decltype(preference_)>(cublasLtMatmulPreferenceCreate)) {
  const int32_t transposed = CUBLAS_OP_T;
  check_blas(cublasLtMatmulDescSetAttribute(operation_.get(), CUBLASLT_MATMUL_DESC_TRANSA, &transposed,
                                            sizeof transposed),
             "setting up");
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check_blas(cublasLtMatmulPreferenceSetAttribute(preference_.get(), attribute, &value, sizeof value),
               "setting up");
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kMatmulWorkspaceBytes});
  // The other ways to add the parts of a split product round each part to bf16.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
}

// The library's matrices are column-major, so it sees each of ours transposed: out' = weight * in'.
// Its first suggestion is taken untimed, so that answers are the same after a restart.
Matmul::Recipe Matmul::make_recipe(const Product& product) const {
  const auto layout = [](cudaDataType_t type, uint64_t width, uint64_t rows, int64_t stride) {
    return create_with<Layout>(cublasLtMatrixLayoutCreate, type, width, rows, stride);
  };
  Recipe recipe{layout(CUDA_R_16BF, product.inputs, product.outputs, product.inputs),
                layout(CUDA_R_16BF, product.inputs, product.rows, product.inputs),
                layout(product.out_type, product.outputs, product.rows, product.out_stride)};
  cublasLtMatmulHeuristicResult_t suggestion{};
  int found = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      library_.get(), operation_.get(), recipe.weight.get(), recipe.in.get(), recipe.out.get(),
      recipe.out.get(), preference_.get(), 1, &suggestion, &found);
  const std::string doing = "choosing a kernel for " + std::to_string(product.rows) + " rows, " +
                            std::to_string(product.inputs) + " inputs and " +
                            std::to_string(product.outputs) + " outputs";
  check_blas(status == CUBLAS_STATUS_SUCCESS && found == 0 ? CUBLAS_STATUS_NOT_SUPPORTED : status,
             doing.c_str());
  recipe.algorithm = suggestion.algo;
  return recipe;
}

void Matmul::run(const Product& product, const Bf16* in, const Bf16* weight, void* out, cudaStream_t stream) {
  auto found = recipes_.find(product);
  if (found == recipes_.end()) found = recipes_.emplace(product, make_recipe(product)).first;
  const Recipe& recipe = found->second;
  const float one = 1;
  const float zero = 0;
  check_blas(cublasLtMatmul(library_.get(), operation_.get(), &one, weight, recipe.weight.get(), in,
                            recipe.in.get(), &zero, out, recipe.out.get(), out, recipe.out.get(),
                            &recipe.algorithm, workspace_.get(), kMatmulWorkspaceBytes, stream),
             "multiplying");
}

}  // namespace troupe::kernels::cuda
