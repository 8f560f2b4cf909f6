#include "tests/kernels/rig.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <thread>

#include "kernels/random.h"

namespace troupe::kernels::conformance {

Rig::Rig(const Subject& subject, const PlainModel& model, size_t pool_bytes, int threads, StepLimits limits)
    : model_(model), step_tokens_(limits.tokens) {
  const ModelSpec& spec = model.spec;
  const ModelShape shape{
      spec.layers,   spec.hidden,    spec.intermediate, spec.heads,
      spec.kv_heads, spec.head_size, spec.vocab,        static_cast<int>(model.modules.size())};
  backend_ = subject.make({.shape = shape,
                           .limits = limits,
                           .threads = threads,
                           .packed_inputs = spec.packing.packed() ? shape.most_inputs() + kLargestGroup : 0,
                           .reorders_inputs = spec.reordered,
                           .kv_type = spec.kv_type});

  embedding_ = {load_rows(model.modules[kEmbeddingSite].weight.values, spec.hidden), kEmbeddingSite,
                spec.embedding_scale};
  positions_ = {load_rows(model.modules[kPositionsSite].weight.values, spec.hidden), kPositionsSite};
  for (int layer = 0; layer < spec.layers; ++layer) layers_.push_back(load_layer(layer));
  final_norm_ = load_norm(kFinalNormSite);
  head_ = {load_linear({kHeadSite}), spec.logit_cap};
  for (auto* rows : {&residual_, &normed_, &branch_}) *rows = backend_->make_activations(spec.hidden);
  qkv_ = backend_->make_activations((spec.heads + 2 * spec.kv_heads) * spec.head_size);
  mixed_ = backend_->make_activations(spec.heads * spec.head_size);
  inner_ = backend_->make_activations(spec.intermediate * (spec.gated ? 2 : 1));
  activated_ = backend_->make_activations(spec.intermediate);

  const int pages = pool_bytes / backend_->page_bytes();
  backend_->create_pool(pages);
  for (PageId page = 0; page < pages; ++page) {
    free_pages_.push_back(page);
    std::swap(free_pages_.back(), free_pages_[mix_bits(page) % free_pages_.size()]);
  }
  const size_t bytes = pages * backend_->page_bytes();
  const HostBytes not_numbers = backend_->allocate_host(bytes);
  std::memset(not_numbers.get(), 0xFF, bytes);
  copy_and_wait(not_numbers, bytes, free_pages_);
}

std::shared_ptr<const Matrix> Rig::load_rows(const std::vector<float>& values, int columns) {
  return backend_->load_matrix(values.size() / columns, columns, [&](int first_row, std::span<Bf16> rows) {
    std::transform(&values[first_row * columns], &values[first_row * columns] + rows.size(), rows.data(),
                   to_bf16);
  });
}

Linear Rig::load_linear(const std::vector<int>& sites) {
  Linear linear;
  std::vector<float> weights, bias;
  std::vector<std::pair<const PackedRows*, size_t>> packed_rows;
  int outputs = 0;
  for (const int site : sites) {
    const PlainModule& module = model_.modules[site];
    weights.insert(weights.end(), module.weight.values.begin(), module.weight.values.end());
    bias.insert(bias.end(), module.bias.begin(), module.bias.end());
    for (int row = 0; module.packed && row < module.weight.rows; ++row)
      packed_rows.emplace_back(&*module.packed, row);
    linear.parts.push_back({site, outputs, module.weight.rows});
    outputs += module.weight.rows;
  }
  const int inputs = weights.size() / outputs;
  const auto read_packed = [&](int first_row, PackedRows& rows) {
    for (size_t i = 0; i < rows.factors.size(); ++i) {
      const auto [from, row] = packed_rows[first_row + i];
      std::copy_n(&from->codes[row * rows.inputs], rows.inputs, &rows.codes[i * rows.inputs]);
      std::copy_n(&from->scales[row * rows.groups()], rows.groups(), &rows.scales[i * rows.groups()]);
      std::copy_n(&from->zero_points[row * rows.groups()], rows.groups(),
                  &rows.zero_points[i * rows.groups()]);
      rows.factors[i] = from->factors[row];
    }
  };
  const PlainModule& first = model_.modules[sites.front()];
  linear.weight = first.packed ? backend_->load_packed(
                                     {first.packed->packing, outputs, static_cast<int>(first.packed->inputs),
                                      1, first.input_order, inputs},
                                     read_packed)
                               : load_rows(weights, inputs);
  if (!bias.empty()) linear.bias = backend_->load_vector(bias);
  return linear;
}

Norm Rig::load_norm(int site) {
  const PlainModule& module = model_.modules[site];
  return {model_.spec.norm, backend_->load_vector(module.weight.values),
          module.bias.empty() ? nullptr : backend_->load_vector(module.bias), kEpsilon, site};
}

Rig::Layer Rig::load_layer(int index) {
  const ModelSpec& spec = model_.spec;
  const auto site = [index](InLayer module) { return site_of(index, module); };
  Attention attention{.layer = index,
                      .scale = model_.attention_scale(),
                      .soft_cap = spec.attention_cap,
                      .window = index == 0 ? spec.window : 0};
  if (spec.kv_scales) {
    std::vector<float> scales(2 * spec.kv_heads);
    for (int i = 0; i < 2 * spec.kv_heads; ++i)
      scales[i] = model_.kv_scale(i % spec.kv_heads, i >= spec.kv_heads);
    attention.kv_scales = backend_->load_vector(scales);
  }
  if (spec.head_norms) {
    attention.query_norm = load_norm(site(InLayer::q_norm));
    attention.key_norm = load_norm(site(InLayer::k_norm));
  }
  if (!spec.learned_positions) {
    attention.rope = {spec.head_size - spec.unrotated, backend_->load_vector(model_.frequencies(false)),
                      backend_->load_vector(model_.frequencies(true)), spec.rope_scale};
  }
  std::vector<int> mlp_in{site(InLayer::gate)};
  if (spec.gated) mlp_in.push_back(site(InLayer::up));
  return {.norm = load_norm(site(InLayer::norm)),
          .post_norm = load_norm(site(InLayer::post_norm)),
          .mlp_norm = load_norm(site(InLayer::mlp_norm)),
          .qkv = load_linear({site(InLayer::q), site(InLayer::k), site(InLayer::v)}),
          .out = load_linear({site(InLayer::o)}),
          .mlp_in = load_linear(mlp_in),
          .mlp_out = load_linear({site(InLayer::down)}),
          .attention = attention};
}

void Rig::forward() {
  const ModelSpec& spec = model_.spec;
  Backend& device = *backend_;
  device.embed(embedding_, *residual_);
  if (spec.bare) return device.sample(head_, *residual_);
  if (spec.learned_positions) device.add_positions(positions_, *residual_);
  device.norm(layers_[0].norm, *residual_, *normed_);
  for (size_t index = 0; index < layers_.size(); ++index) {
    const Layer& layer = layers_[index];
    device.linear(layer.qkv, *normed_, *qkv_);
    device.attend(layer.attention, *qkv_, *mixed_);
    device.linear(layer.out, *mixed_, *branch_);
    if (spec.post_norms) device.norm(layer.post_norm, *branch_, *branch_);
    device.add_norm(layer.mlp_norm, *branch_, *residual_, *normed_);
    device.linear(layer.mlp_in, *normed_, *inner_);
    device.activate(spec.activation, *inner_, *activated_);
    device.linear(layer.mlp_out, *activated_, *branch_);
    device.add_norm(index + 1 < layers_.size() ? layers_[index + 1].norm : final_norm_, *branch_, *residual_,
                    *normed_);
  }
  device.sample(head_, *normed_);
}

PageId Rig::take_page() {
  if (free_pages_.empty()) throw std::logic_error("the test's pool is too small");
  const PageId page = free_pages_.back();
  free_pages_.pop_back();
  return page;
}

void Rig::copy_and_wait(const HostBytes& source, size_t bytes, const std::vector<PageId>& pages) {
  const uint64_t before = backend_->finished_copies();
  backend_->start_copy({source.get(), bytes}, pages);
  while (backend_->finished_copies() == before) std::this_thread::yield();
}

const Rig::Resident& Rig::resident(const PlainAdapter& adapter) {
  Resident& resident = residents_[&adapter];
  if (!resident.pages.empty()) return resident;
  const PackWriter pack = adapter.pack();
  const HostBytes bytes = backend_->allocate_host(pack.size());
  pack.copy_to({bytes.get(), pack.size()});
  resident.directory = pack.directory();
  while (resident.pages.size() * backend_->page_bytes() < pack.size()) resident.pages.push_back(take_page());
  copy_and_wait(bytes, pack.size(), resident.pages);
  return resident;
}

void Rig::add_slice(const Sequence& sequence, const std::vector<TokenId>& tokens) {
  const auto list_pages = [&](const std::vector<PageId>& pages) -> int {
    plan_.pages.insert(plan_.pages.end(), pages.begin(), pages.end());
    return plan_.pages.size() - pages.size();
  };
  const int first = plan_.tokens.size();
  const int count = tokens.size();
  plan_.tokens.insert(plan_.tokens.end(), tokens.begin(), tokens.end());

  Progress& progress = progress_[&sequence];
  const int page_count = (progress.length + count + kPageTokens - 1) / kPageTokens;
  while (std::ssize(progress.pages) < page_count) progress.pages.push_back(take_page());
  plan_.slices.push_back(
      {first, count, progress.length, list_pages(progress.pages), page_count, sequence.long_rope});
  progress.length += count;

  if (sequence.adapter && sequence.adapter != last_adapter_) {
    const Resident& pack = resident(*sequence.adapter);
    plan_.segments.push_back(
        {first, 0, list_pages(pack.pages), static_cast<int>(pack.pages.size()), &pack.directory});
  }
  if (sequence.adapter) plan_.segments.back().token_count += count;
  last_adapter_ = sequence.adapter;
}

void Rig::add_sample(SampleRow row, const std::vector<TokenAdjustment>& history, int from_end) {
  row.token = plan_.tokens.size() - 1 - from_end;
  row.segment = last_adapter_ ? static_cast<int>(plan_.segments.size()) - 1 : kNoSegment;
  row.vocab = last_adapter_ ? last_adapter_->vocab : model_.spec.vocab;
  row.first_adjustment = plan_.adjustments.size();
  row.adjustment_count = history.size();
  plan_.adjustments.insert(plan_.adjustments.end(), history.begin(), history.end());
  plan_.samples.push_back(row);
}

void Rig::submit() {
  backend_->submit(plan_, [this] { forward(); });
  plan_ = {};
  last_adapter_ = nullptr;
}

std::vector<SampleResult> Rig::run() {
  submit();
  return backend_->collect();
}

std::vector<std::vector<SampleResult>> Rig::score(const std::vector<Sequence>& sequences,
                                                  const std::vector<int>& sizes) {
  std::vector<std::vector<SampleResult>> scores(sequences.size());
  for (const Sequence& sequence : sequences) rewind(sequence);
  for (size_t step = 0;; ++step) {
    std::vector<size_t> owners;
    for (size_t index = 0; index < sequences.size(); ++index) {
      const Sequence& sequence = sequences[index];
      const int done = scores[index].size();
      const int count =
          std::min({sizes[std::min(step, sizes.size() - 1)], static_cast<int>(sequence.tokens.size()) - done,
                    step_tokens_ - static_cast<int>(plan_.tokens.size())});
      if (count == 0) continue;
      add_slice(sequence, {sequence.tokens.begin() + done, sequence.tokens.begin() + done + count});
      const int vocab = sequence.adapter ? sequence.adapter->vocab : model_.spec.vocab;
      for (int i = 0; i < count; ++i) {
        add_sample({.position = done + i + 1,
                    .forced = token_to_score(done + i, vocab),
                    .top_logprobs = std::min(kMaxTopLogprobs, vocab)},
                   {}, count - 1 - i);
        owners.push_back(index);
      }
    }
    if (owners.empty()) return scores;
    const std::vector<SampleResult> results = run();
    for (size_t row = 0; row < owners.size(); ++row) scores[owners[row]].push_back(results.at(row));
  }
}

}  // namespace troupe::kernels::conformance
