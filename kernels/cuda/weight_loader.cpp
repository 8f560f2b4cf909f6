#include "kernels/cuda/weight_loader.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace troupe::kernels::cuda {
namespace {

// Turns a byte for each code into the tiles of PackedView.
template <Codes kCodes>
void lay_out_tiles(const PackedRows& rows, std::byte* out) {
  constexpr int kBits = Packing{kCodes}.code_bits();
  constexpr int kInWord = 32 / kBits;
  const size_t blocks = rows.inputs / kPackedBlock;
  const uint8_t* codes = rows.codes.data();
  for (int row = 0; row < rows.rows(); ++row) {
    for (size_t block = 0; block < blocks; ++block) {
      std::byte* tile = out + (row / kPackedRows * blocks + block) * packed_tile_bytes(kBits);
      for (int input = 0; input < kPackedBlock; input += kInWord, codes += kInWord) {
        uint32_t word = 0;
        for (int i = 0; i < kInWord; ++i) word |= uint32_t{codes[i]} << kBits * place_in_word(kCodes, i);
        std::memcpy(tile + packed_codes_at(kBits, row % 8 * 4 + input / kLaneInputs, row % kPackedRows / 8) +
                        input % kLaneInputs * kBits / 8,
                    &word, sizeof word);
      }
    }
  }
}

auto tile_writer(Codes codes) {
  if (codes == Codes::int4) return lay_out_tiles<Codes::int4>;
  if (codes == Codes::int8) return lay_out_tiles<Codes::int8>;
  return codes == Codes::fp8 ? lay_out_tiles<Codes::fp8> : lay_out_tiles<Codes::nf4>;
}

// Calls put(index in `rows`, index on the device) for each group.
void for_each_group(const PackedRows& rows, const auto& put) {
  const size_t groups = rows.groups();
  for (int row = 0; row < rows.rows(); ++row) {
    for (size_t group = 0; group < groups; ++group)
      put(row * groups + group, packed_scale_index(row / kPackedRows * groups + group, row % kPackedRows));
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

std::shared_ptr<const Matrix> WeightLoader::packed(const PackedMatrix& described, const PackedReader& read) {
  const Packing packing = described.packing;
  const size_t outputs = described.outputs;
  const size_t code_bytes = size_t{1} * described.inputs * packing.code_bits() / 8;  // these three, of a row
  const size_t groups = described.inputs / packing.group;
  const size_t scale_bytes = groups * packing.scale_bytes();
  const size_t order_bytes = std::span(described.input_order).size_bytes();
  auto matrix = std::make_shared<DeviceMatrix>(described.outputs, described.width());
  matrix->packed_bytes =
      allocate_device(outputs * (packing.bytes(described.inputs) + sizeof(float)) + order_bytes);
  std::byte* tiles = matrix->packed_bytes.get();
  auto* factors = reinterpret_cast<float*>(tiles + outputs * code_bytes);
  auto* order = reinterpret_cast<std::byte*>(factors + outputs);
  std::byte* scales = order + order_bytes;
  std::byte* zero_points = scales + outputs * scale_bytes;
  matrix->packed = {packing,          std::countr_zero(static_cast<unsigned>(packing.group)),
                    described.inputs, tiles,
                    scales,           zero_points,
                    factors};
  if (order_bytes > 0) {
    upload(order, described.input_order.data(), order_bytes);
    matrix->input_order = reinterpret_cast<const int32_t*>(order);
  }

  std::byte* buffer = buffer_.get();
  const size_t batch = kBufferBytes / described.inputs / kPackedRows * kPackedRows;
  for (size_t first = 0; first < outputs; first += batch) {
    const size_t count = std::min(batch, outputs - first);
    PackedRows rows(packing, static_cast<int>(count), described.inputs);
    read(static_cast<int>(first), rows);
    rows.normalise();
    upload(factors + first, rows.factors.data(), count * sizeof(float));
    tile_writer(packing.codes)(rows, buffer);
    upload(tiles + first * code_bytes, buffer, count * code_bytes);
    for_each_group(
        rows, [&](size_t from, size_t to) { rows.store_scale(from, buffer + to * packing.scale_bytes()); });
    upload(scales + first * scale_bytes, buffer, count * scale_bytes);
    if (!packing.has_zero_points()) continue;
    for_each_group(rows, [&](size_t from, size_t to) { buffer[to] = std::byte{rows.zero_points[from]}; });
    upload(zero_points + first * groups, buffer, count * groups);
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
