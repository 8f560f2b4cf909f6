#pragma once

#include "kernels/cuda/handles.h"
#include "kernels/cuda/step_buffers.h"

namespace troupe::kernels::cuda {

struct DeviceMatrix : Matrix {
  DeviceMatrix(int outputs, int inputs) : outputs(outputs), inputs(inputs) {}

  int outputs;
  int inputs;
  // Rows of zeros follow up to a multiple of kTileWidth: cuBLASLt's fast kernels refuse an odd vocabulary.
  DeviceArray<Bf16> values;
  // A packed matrix has these in place of `values`. The view and the order point into the bytes.
  DeviceArray<std::byte> packed_bytes;
  PackedView packed{};
  const int32_t* input_order = nullptr;
};

// Zeros follow up to a multiple of kTileWidth.
struct DeviceVector : Vector {
  DeviceArray<float> values;
};

struct DeviceRows : Activations {
  DeviceArray<Bf16> values;
  int width = 0;
};

inline const DeviceMatrix& on_device(const Matrix& matrix) {
  return static_cast<const DeviceMatrix&>(matrix);
}
inline DeviceRows& on_device(Activations& rows) { return static_cast<DeviceRows&>(rows); }

inline const float* floats_of(const std::shared_ptr<const Vector>& vector) {
  return vector ? static_cast<const DeviceVector&>(*vector).values.get() : nullptr;
}

// The step being launched.
struct Step {
  const StepTables& tables;
  StepArrays arrays;
  StepView view;

  const StepShape& shape() const { return tables.shape; }
  // A recording also serves later steps of its shape, whose adapters may do more than this one's.
  bool may_have(int site, int flags) const {
    return shape().recordable() ? shape().adapters : (tables.site_flags.at(site) & flags) != 0;
  }
};

}  // namespace troupe::kernels::cuda
