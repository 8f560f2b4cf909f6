#include "runtime/group/messages.h"

#include <algorithm>

namespace troupe::group {
namespace {

template <class Value>
void append_array(std::vector<std::byte>& out, const std::vector<Value>& values) {
  static_assert(std::is_trivially_copyable_v<Value>);
  const auto count = static_cast<uint32_t>(values.size());
  for (const std::span<const std::byte> bytes :
       {std::span<const std::byte>(std::as_bytes(std::span(&count, 1))), std::as_bytes(std::span(values))}) {
    out.insert(out.end(), bytes.begin(), bytes.end());
  }
}

template <class Value>
void receive_array(Link& link, std::vector<Value>& values) {
  values.resize(receive_value<uint32_t>(link, kLeader));
  link.receive(kLeader, std::as_writable_bytes(std::span(values)));
}

void for_each_array(auto& plan, const auto& visit) {
  visit(plan.tokens);
  visit(plan.slices);
  visit(plan.segments);
  visit(plan.pages);
  visit(plan.samples);
  visit(plan.adjustments);
  visit(plan.later_slices);
  visit(plan.pooled);
}

class LinkedPeers : public kernels::Peers {
 public:
  LinkedPeers(std::shared_ptr<Link> link, kernels::Shard shard) : link_(std::move(link)), shard_(shard) {}

  void all_reduce(std::span<float> values) override {
    if (shard_.index == kLeader) {
      theirs_.resize(values.size());
      for (int shard = 1; shard < shard_.count; ++shard) {
        link_->receive(shard, std::as_writable_bytes(std::span(theirs_)));
        std::ranges::transform(values, theirs_, values.begin(), std::plus());
      }
    } else {
      link_->send(kLeader, std::as_bytes(values));
    }
    broadcast(std::as_writable_bytes(values));
  }

  void broadcast(std::span<std::byte> bytes) override {
    if (shard_.index != kLeader) return link_->receive(kLeader, bytes);
    for (int shard = 1; shard < shard_.count; ++shard) link_->send(shard, bytes);
  }

 private:
  std::shared_ptr<Link> link_;
  kernels::Shard shard_;
  std::vector<float> theirs_;
};

}  // namespace

std::vector<std::byte> encode_plan(const kernels::StepPlan& plan) {
  std::vector<std::byte> bytes = {static_cast<std::byte>(StepOrder::launch)};
  for_each_array(plan, [&](const auto& values) { append_array(bytes, values); });
  return bytes;
}

kernels::StepPlan receive_plan(Link& link) {
  kernels::StepPlan plan;
  for_each_array(plan, [&](auto& values) { receive_array(link, values); });
  for (kernels::AdapterSegment& segment : plan.segments) segment.directory = nullptr;
  return plan;
}

std::vector<std::byte> encode_masks(const std::vector<kernels::MaskWord>& masks) {
  std::vector<std::byte> bytes = {static_cast<std::byte>(StepOrder::apply_masks)};
  append_array(bytes, masks);
  return bytes;
}

std::vector<kernels::MaskWord> receive_masks(Link& link) {
  std::vector<kernels::MaskWord> masks;
  receive_array(link, masks);
  return masks;
}

void send_pages(Link& link, int shard, const std::vector<kernels::PageId>& pages) {
  std::vector<std::byte> bytes;
  append_array(bytes, pages);
  link.send(shard, bytes);
}

std::vector<kernels::PageId> receive_pages(Link& link) {
  std::vector<kernels::PageId> pages;
  receive_array(link, pages);
  return pages;
}

std::shared_ptr<kernels::Peers> peers_over(std::shared_ptr<Link> link, kernels::Shard shard) {
  return std::make_shared<LinkedPeers>(std::move(link), shard);
}

}  // namespace troupe::group
