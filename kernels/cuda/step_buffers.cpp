#include "kernels/cuda/step_buffers.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels/cuda/launches.h"

namespace troupe::kernels::cuda {
namespace {

// Growing voids the graphs, so buffers start large and then double.
size_t room_for(size_t bytes) { return std::max(2 * bytes, kStepTableBytes); }

size_t transfer_bytes(std::span<const std::byte> content) {
  return (content.size() + kTransferAlignment - 1) / kTransferAlignment * kTransferAlignment;
}

}  // namespace

template <class T>
T* StepBuffers::add(std::span<const T> table, size_t first_bytes) {
  Buffer& buffer = buffers_.at(added_++);
  buffer.content = std::as_bytes(table);
  if (!buffer.memory || transfer_bytes(buffer.content) > buffer.bytes) {
    const size_t bytes = transfer_bytes(buffer.content);
    buffer.bytes = bytes <= first_bytes ? first_bytes : room_for(bytes);
    outgrown_.push_back(std::exchange(buffer.memory, allocate_device(buffer.bytes)));
    moved_ = true;
  }
  return reinterpret_cast<T*>(buffer.memory.get());
}

StepArrays StepBuffers::upload(const StepPlan& plan, const StepTables& tables, Staging& staging,
                               cudaStream_t stream) {
  added_ = 0;
  moved_ = false;
  const auto put = [&](const auto& table) { return add(std::span(table), kStepTableBytes); };
  const auto list = [&](TileUse use) { return put(tables.lists[use].tiles); };
  const StepArrays arrays{
      .tokens = put(tables.tokens),
      .pages = put(plan.pages),
      .site_flags = put(tables.site_flags),
      .samples = put(tables.samples),
      .pooled = put(tables.pooled),
      .adjustments = put(plan.adjustments),
      .tiles = {list(kShrink), list(kExpand), list(kHeadShrink), list(kHeadExpand), list(kHeadRows)},
      .low_rank = {add(std::span(tables.updates), tables.most_update_bytes), put(tables.first_update)},
      .slices = {put(tables.slices), put(tables.first_token), put(tables.first_page),
                 put(tables.first_partial), put(std::span(&tables.chunk_tokens, 1))},
      .work = {put(tables.work_slice), put(tables.work_tile), put(tables.work_chunk), put(tables.work_valid)},
      .later_kv_pages = put(tables.later_kv_pages),
      .moved = moved_};
  send(staging, stream);
  return arrays;
}

const MaskWord* StepBuffers::upload(std::span<const MaskWord> masks, Staging& staging, cudaStream_t stream) {
  added_ = 0;
  const MaskWord* on_device = add(masks, kStepTableBytes);
  send(staging, stream);
  return on_device;
}

void StepBuffers::send(Staging& staging, cudaStream_t stream) {
  size_t total = 0;
  for (const Buffer& buffer : buffers_) total += transfer_bytes(buffer.content);
  if (total > staging.bytes) {
    staging.bytes = room_for(total);
    outgrown_staging_.push_back(std::exchange(staging.memory, allocate_pinned(staging.bytes)));
  }

  static_assert(kStepTables <= kMaxTransfers);
  TransferArgs args{};
  std::byte* next = staging.memory.get();
  for (const Buffer& buffer : buffers_) {
    if (buffer.content.empty()) continue;
    std::memcpy(next, buffer.content.data(), buffer.content.size());
    args.ranges[args.count++] = {next, buffer.memory.get(), transfer_bytes(buffer.content)};
    next += transfer_bytes(buffer.content);
  }
  transfer(args, stream);
}

}  // namespace troupe::kernels::cuda
