#include "kernels/cuda/weight_loader.h"

#include <algorithm>
#include <cstring>

namespace troupe::kernels::cuda {
namespace {

// Turns row-major codes and scales into the tiles of PackedView.
template <Packing kPacking>
void lay_out_tiles(const uint8_t* codes, const float* scales, int rows, int blocks, std::byte* out) {
  constexpr size_t kBlockBytes = code_bytes(kPacking, kPackedBlock);
  for (int first_row = 0; first_row < rows; first_row += kPackedRows) {
    for (int block = 0; block < blocks; ++block, out += packed_tile_bytes(kPacking)) {
      for (int row = 0; row < kPackedRows; ++row) {
        const size_t index = static_cast<size_t>(first_row + row) * blocks + block;
        const int g = row % 8;
        const int half = row / 8;
        for (int t = 0; t < 4; ++t) {
          std::memcpy(out + packed_codes_at(kPacking, 4 * g + t, half),
                      codes + index * kBlockBytes + t * kBlockBytes / 4, kBlockBytes / 4);
        }
        std::memcpy(out + packed_scales_at(kPacking, g) + half * sizeof(float), scales + index,
                    sizeof(float));
      }
    }
  }
}

}  // namespace

void WeightLoader::upload(void* to, const void* from, size_t bytes) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream_), "loading weights");
  synchronize(stream_);
}

std::shared_ptr<const Matrix> WeightLoader::matrix(int outputs, int inputs, const RowReader& read) {
  auto matrix = std::make_shared<DeviceMatrix>(outputs, inputs);
  const size_t width = inputs;
  matrix->values = allocate_zeros<Bf16>(round_up(outputs, kTileWidth) * width, stream_);
  const int batch = static_cast<int>(kBufferBytes / (width * sizeof(Bf16)));
  for (int first = 0; first < outputs; first += batch) {
    const std::span rows(reinterpret_cast<Bf16*>(buffer_.get()), std::min(batch, outputs - first) * width);
    read(first, rows);
    upload(matrix->values.get() + first * width, rows.data(), rows.size_bytes());
  }
  return matrix;
}

std::shared_ptr<const Matrix> WeightLoader::packed(Packing packing, int outputs, int inputs,
                                                   const PackedReader& read) {
  auto matrix = std::make_shared<DeviceMatrix>(outputs, inputs);
  const size_t row_bytes = packed_bytes(packing, inputs);
  matrix->packing = packing;
  matrix->tiles = allocate_device(outputs * row_bytes);
  const int batch = static_cast<int>(kBufferBytes / row_bytes) / kPackedRows * kPackedRows;
  const auto lay_out = packing == Packing::nf4 ? lay_out_tiles<Packing::nf4> : lay_out_tiles<Packing::fp8>;
  std::vector<uint8_t> codes;
  std::vector<float> scales;
  for (int first = 0; first < outputs; first += batch) {
    const int rows = std::min(batch, outputs - first);
    codes.resize(rows * code_bytes(packing, inputs));
    scales.resize(static_cast<size_t>(rows) * inputs / kPackedBlock);
    read(first, codes, scales);
    lay_out(codes.data(), scales.data(), rows, inputs / kPackedBlock, buffer_.get());
    upload(matrix->tiles.get() + first * row_bytes, buffer_.get(), rows * row_bytes);
  }
  return matrix;
}

std::shared_ptr<const Vector> WeightLoader::vector(std::span<const float> values) {
  auto vector = std::make_shared<DeviceVector>();
  vector->values = allocate_zeros<float>(round_up(static_cast<int>(values.size()), kTileWidth), stream_);
  upload(vector->values.get(), values.data(), values.size_bytes());
  return vector;
}

}  // namespace troupe::kernels::cuda
