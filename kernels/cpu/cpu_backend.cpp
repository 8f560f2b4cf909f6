#include "kernels/cpu/cpu_backend.h"

#include <strings.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <numbers>
#include <numeric>
#include <optional>
#include <stdexcept>

#include "kernels/cpu/attention.h"
#include "kernels/cpu/experts.h"
#include "kernels/cpu/host_limits.h"
#include "kernels/cpu/linear.h"
#include "kernels/cpu/recurrence.h"
#include "kernels/cpu/sampler.h"
#include "kernels/cpu/token_ops.h"
#include "kernels/footprint.h"
#include "kernels/host_bytes.h"

namespace troupe::kernels {
namespace cpu {
namespace {

// Logits are wide, so a step's samples take turns at a buffer of this many rows.
constexpr int kSamplesAtOnce = 48;

int width_of(const Activations& activations) { return static_cast<const RowBuffer&>(activations).width(); }

int threads_of(const BackendOptions& options) {
  return options.threads > 0 ? options.threads : usable_cores();
}

size_t page_bytes_of(const BackendOptions& options) {
  const auto elements = [](const ModelShape& kind) {
    return kv_block_elements(kind.head_size) * kind.layers_in_page() * kind.kv_heads;
  };
  return std::max(elements(options.shape), elements(options.shape.with_global_heads())) *
         element_bytes(options.kv_type);
}

std::vector<const Simd*> preferred_simd() {
  std::vector<const Simd*> sets = supported_simd();
  const char* wanted = std::getenv("TROUPE_CPU_INSTRUCTIONS");
  if (!wanted || !*wanted) return sets;
  std::string known;
  for (auto set = sets.begin(); set != sets.end(); ++set) {
    if (strcasecmp((*set)->name, wanted) == 0) {
      std::rotate(sets.begin(), set, set + 1);
      return sets;
    }
    known += (known.empty() ? "" : ", ") + std::string((*set)->name);
  }
  throw std::runtime_error("TROUPE_CPU_INSTRUCTIONS is \"" + std::string(wanted) +
                           "\", but this processor runs only " + known);
}

class CpuBackend final : public Backend {
 public:
  CpuBackend(const Simd& simd, const BackendOptions& options)
      : simd_(simd),
        options_(options),
        threads_(threads_of(options), Seating::here(threads_of(options), options.first_core)),
        weights_(threads_.seating()),
        sampled_hidden_(kSamplesAtOnce, options.shape.hidden, threads_.seating()),
        logits_(kSamplesAtOnce, options.shape.vocab + kMaxAddedTokens, threads_.seating()) {}

  std::shared_ptr<const Matrix> load_matrix(int outputs, int inputs, const RowReader& read) override {
    return std::make_shared<StripMatrix>(simd_, weights_, outputs, inputs, read);
  }

  std::shared_ptr<const Matrix> load_packed(const PackedMatrix& matrix, const PackedReader& read) override {
    return std::make_shared<StripMatrix>(simd_, weights_, matrix, read);
  }

  std::shared_ptr<const Vector> load_vector(std::span<const float> values) override {
    return std::make_shared<FloatVector>(values);
  }

  std::unique_ptr<Activations> make_activations(int width) override {
    return std::make_unique<RowBuffer>(options_.limits.tokens, width, threads_.seating());
  }

  MemoryInfo memory() const override { return usable_memory(); }

  size_t page_bytes() const override { return page_bytes_of(options_); }

  void create_pool(int pages) override {
    pool_ = std::make_unique<PagePool>(page_bytes(), pages, threads_.seating());
  }

  void join_group(std::shared_ptr<Peers> peers) override {
    peers_ = std::move(peers);
    uncollected_.clear();
  }

  // Every collective goes through Peers, which throws by itself.
  void abort_group() override {}

  HostBytes allocate_host(size_t bytes) override { return allocate_plain(bytes); }

  void start_copy(std::span<const std::byte> source, std::span<const PageId> pages) override {
    pool_->start_copy(source, pages);
  }

  uint64_t finished_copies() override { return pool_ ? pool_->finished_copies() : 0; }
  DirectPages& direct_pages() override { return *pool_; }

  bool asynchronous() const override { return false; }

  void submit(const StepPlan& plan, const std::function<void()>& forward) override {
    if (std::ssize(plan.tokens) > options_.limits.tokens)
      throw std::runtime_error("a step has too many tokens");
    const Seating::Seated seated = threads_.seat_caller();
    held_.reset();
    if (plan.awaits_masks()) held_ = std::make_unique<HeldStep>(HeldStep{plan});
    Step step = resolve(held_ ? held_->plan : plan);
    AttentionRunner attention(step, options_.shape, options_.kv_type, split_attention_);
    std::optional<AttentionRunner> global_attention;
    if (global_shape_.kv_heads > 0)
      global_attention.emplace(step, global_shape_, options_.kv_type, split_global_attention_);
    step_ = &step;
    attention_ = {&attention, global_attention ? &*global_attention : nullptr};
    latest_.assign(plan.samples.size() + plan.pooled.size(), {});
    if (!plan.tokens.empty()) forward();
    step_ = nullptr;
    attention_ = {};
    if (held_) {
      held_->step.emplace(std::move(step));
    } else {
      uncollected_.push_back(latest_);
    }
  }

  void apply_masks(std::span<const MaskWord> masks) override {
    const std::unique_ptr<HeldStep> held = std::move(held_);
    if (!held || !held->step) throw std::runtime_error("no step awaits masks");
    const Seating::Seated seated = threads_.seat_caller();
    step_ = &*held->step;
    choose(held->head, *held->hidden, masks);
    step_ = nullptr;
    uncollected_.push_back(latest_);
  }

  std::vector<SampleResult> collect() override {
    if (uncollected_.empty()) throw std::runtime_error("there is no step to collect");
    std::vector<SampleResult> results = std::move(uncollected_.front());
    uncollected_.pop_front();
    return results;
  }

  void embed(const Embedding& tokens, Activations& out) override {
    const size_t width = width_of(out);
    for_each_token(*step_, width * 32, [&](size_t i) {
      look_up(simd_, tokens, step_->tokens[i].pack, step_->tokens[i].id, {rows_of(out)[i], width});
    });
  }

  void add_positions(const Embedding& positions, Activations& rows) override {
    const int width = width_of(rows);
    for_each_token(*step_, width * 32, [&](size_t i) {
      std::vector<float> entry(width);
      look_up(simd_, positions, step_->tokens[i].pack, step_->tokens[i].position, entry);
      simd_.scale_and_shift(rows_of(rows)[i], width, nullptr, entry.data());
    });
  }

  void norm(const Norm& norm, Activations& in, Activations& out) override {
    const int width = width_of(in);
    for_each_token(*step_, width * 16, [&](size_t i) {
      apply_norm(simd_, norm, step_->tokens[i].pack, rows_of(in)[i], width, rows_of(out)[i]);
    });
  }

  void add_norm(const Norm& norm, Activations& branch, Activations& residual, Activations& out) override {
    const int width = width_of(residual);
    for_each_token(*step_, width * 24, [&](size_t i) {
      simd_.scale_and_shift(rows_of(residual)[i], width, nullptr, rows_of(branch)[i]);
      if (norm.residual_scale != 1)
        simd_.scale(rows_of(residual)[i], width, norm.residual_scale, rows_of(residual)[i]);
      apply_norm(simd_, norm, step_->tokens[i].pack, rows_of(residual)[i], width, rows_of(out)[i]);
    });
  }

  void linear(const Linear& linear, Activations& in, Activations& out) override {
    linear_.run(*step_, linear, step_->segments, rows_of(in), rows_of(out));
  }

  void all_reduce(Activations& rows) override { sum_over_group(rows_of(rows)); }

  void attend(const Attention& attention, Activations& qkv, Activations& out) override {
    if (attention.joint_norms) apply_joint_norms(attention, rows_of(qkv));
    attention_[attention.global_heads]->run(attention, rows_of(qkv), rows_of(out));
  }

  void recur(const Recurrence& recurrence, Activations& projected, Activations& rates, Activations& convolved,
             Activations& out) override {
    run_recurrence(*step_, options_.shape.recurrent, recurrence, rows_of(projected), rows_of(rates),
                   rows_of(convolved), rows_of(out));
  }

  void activate(Activation function, Activations& in, Activations& out) override {
    const int width = width_of(out);
    const bool gated = width_of(in) == 2 * width;
    for_each_token(*step_, width * 32, [&](size_t i) {
      const float* row = rows_of(in)[i];
      simd_.activate(function, row, gated ? row + width : nullptr, width, rows_of(out)[i]);
    });
  }

  void mix_experts(const Experts& experts, Activations& scores, Activations& in, Activations& out) override {
    experts_.run(*step_, linear_, experts, rows_of(scores), rows_of(in), rows_of(out));
  }

  void gate_layer_input(const LayerInput& input, Activations& gates, Activations& projected,
                        Activations& embedded, Activations& out) override {
    const int width = width_of(out);
    for_each_token(*step_, width * 64, [&](size_t i) {
      float* row = rows_of(out)[i];
      apply_norm(simd_, input.norm, step_->tokens[i].pack, rows_of(projected)[i] + input.first_column, width,
                 row);
      simd_.scale_and_shift(row, width, nullptr, rows_of(embedded)[i] + input.first_column);
      simd_.scale(row, width, 1 / std::numbers::sqrt2_v<float>, row);
      simd_.activate(input.activation, rows_of(gates)[i], row, width, row);
    });
  }

  void sample(const Head& head, Activations& hidden) override {
    const std::vector<PooledRow>& pooled = step_->plan.pooled;
    for (size_t i = 0; i < pooled.size(); ++i) {
      const std::span<const float> state(rows_of(hidden)[pooled[i].token], options_.shape.hidden);
      latest_[step_->plan.samples.size() + i].values =
          pooled[i].labels == 0 ? std::vector(state.begin(), state.end())
                                : classify(step_->packs[pooled[i].segment], head.linear.parts[0].site, state);
    }
    if (!held_) return choose(head, hidden, {});
    held_->head = head;
    held_->hidden = &hidden;
  }

 private:
  // A step between its forward pass and its masks.
  struct HeldStep {
    StepPlan plan;
    std::optional<Step> step;
    Head head;
    Activations* hidden = nullptr;
  };

  void choose(const Head& head, Activations& hidden, std::span<const MaskWord> masks) {
    const std::span<const SampleRow> samples = step_->plan.samples;
    for (size_t first = 0; first < samples.size(); first += kSamplesAtOnce) {
      const auto group = samples.subspan(first, std::min<size_t>(kSamplesAtOnce, samples.size() - first));
      const Rows logits = compute_logits(head, group, rows_of(hidden));
      threads_.run(group.size(), group.size() * options_.shape.vocab * 32, [&](size_t i) {
        const SampleRow& row = group[i];
        const auto adjustments =
            std::span(step_->plan.adjustments).subspan(row.first_adjustment, row.adjustment_count);
        if (head.scale != 1) simd_.scale(logits[i], round_up(row.vocab, kStrip), head.scale, logits[i]);
        latest_[first + i] =
            sample_row(simd_, row, adjustments, masks, step_->tokens[row.token].id, head.soft_cap, logits[i]);
      });
    }
  }

  Rows rows_of(const Activations& activations) const {
    return static_cast<const RowBuffer&>(activations).rows(step_->tokens.size());
  }

  void sum_over_group(Rows rows) {
    if (!peers_) throw std::runtime_error("this shard has not joined its group");
    peers_->all_reduce({rows.data, rows.count * rows.stride});
  }

  void apply_joint_norms(const Attention& attention, Rows qkv) {
    const size_t query_width = options_.shape.heads * options_.shape.head_size;
    const size_t key_width = options_.shape.kv_heads * options_.shape.head_size;
    const auto queries = [&](size_t i) { return std::span(qkv[i], query_width); };
    const auto keys = [&](size_t i) { return std::span(qkv[i] + query_width, key_width); };
    // The mean of the shards' means is the whole's, also where several shards hold each KV head.
    const auto share_of_mean = [&](std::span<const float> part) {
      return std::transform_reduce(part.begin(), part.end(), part.begin(), 0.0F) /
             static_cast<float>(part.size() * options_.shard.count);
    };
    std::vector<float> means(2 * step_->tokens.size());
    for_each_token(*step_, query_width * 16, [&](size_t i) {
      means[2 * i] = share_of_mean(queries(i));
      means[2 * i + 1] = share_of_mean(keys(i));
    });
    if (options_.shard.count > 1) sum_over_group({means.data(), means.size(), 1});
    for_each_token(*step_, query_width * 16, [&](size_t i) {
      const PackView* pack = step_->tokens[i].pack;
      const HeadColumns& own = *attention.joint_norms;
      apply_part_of_norm(simd_, *attention.query_norm, pack, means[2 * i], own.first_query, queries(i));
      apply_part_of_norm(simd_, *attention.key_norm, pack, means[2 * i + 1], own.first_key, keys(i));
    });
  }

  Step resolve(const StepPlan& plan) {
    Step step{simd_, threads_, *pool_, plan, std::vector<StepToken>(plan.tokens.size())};
    for (const SequenceSlice& slice : plan.slices) {
      for (int i = 0; i < slice.token_count; ++i) {
        const TokenId token = plan.tokens[slice.first_token + i];
        const TokenId id = token < 0 ? latest_.at(pending_row(token)).chosen.token : token;
        step.tokens[slice.first_token + i] = {id, slice.first_position + i, &slice};
      }
    }
    step.packs.reserve(plan.segments.size());
    for (const AdapterSegment& segment : plan.segments) {
      const PackView& pack =
          step.packs.emplace_back(*pool_, &plan.pages[segment.first_page], *segment.directory);
      step.segments.push_back({segment.first_token, segment.token_count, &pack});
      for (int i = 0; i < segment.token_count; ++i) step.tokens[segment.first_token + i].pack = &pack;
    }
    return step;
  }

  Rows compute_logits(const Head& head, std::span<const SampleRow> samples, Rows hidden) {
    const Rows in = sampled_hidden_.rows(samples.size());
    std::vector<AdapterRows> adapters;
    int vocab = options_.shape.vocab;
    for (int i = 0; i < in.count; ++i) {
      std::copy_n(hidden[samples[i].token] + head.first_input, strips_of(head.linear.weight).inputs(), in[i]);
      if (samples[i].segment == kNoSegment) continue;
      const PackView& pack = step_->packs[samples[i].segment];
      if (i == 0 || samples[i].segment != samples[i - 1].segment) adapters.push_back({i, 0, &pack});
      ++adapters.back().count;
      vocab = std::max(vocab, pack.vocab());
    }
    // Rows only as wide as this step needs leave the rest of the buffer untouched.
    Rows logits = logits_.rows(in.count);
    logits.stride = RowBuffer::stride_for(vocab);
    linear_.run_head(*step_, head.linear, adapters, in, logits);
    if (options_.shard.count > 1) sum_over_group(logits);
    return logits;
  }

  const Simd& simd_;
  BackendOptions options_;
  ModelShape global_shape_ = options_.shape.with_global_heads();
  ThreadPool threads_;
  Arena weights_;
  std::unique_ptr<PagePool> pool_;
  std::shared_ptr<Peers> peers_;
  LinearRunner linear_;
  ExpertRunner experts_{options_.shape};
  Scratch split_attention_;
  Scratch split_global_attention_;
  RowBuffer sampled_hidden_;
  RowBuffer logits_;
  std::vector<SampleResult> latest_;  // of the step submitted last
  std::deque<std::vector<SampleResult>> uncollected_;
  std::unique_ptr<HeldStep> held_;
  // Set during submit().
  const Step* step_ = nullptr;
  std::array<AttentionRunner*, 2> attention_{};  // by Attention::global_heads
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Backend> make_cpu_backend(const BackendOptions& options) {
  return make_cpu_backend(options, *cpu::preferred_simd().front());
}

std::unique_ptr<Backend> make_cpu_backend(const BackendOptions& options, const cpu::Simd& instructions) {
  return std::make_unique<cpu::CpuBackend>(instructions, options);
}

Footprint cpu_footprint(const BackendOptions& options, std::span<const int> widths) {
  const ModelShape& shape = options.shape;
  const auto stride = cpu::RowBuffer::stride_for;
  size_t floats = cpu::kSamplesAtOnce * (stride(shape.hidden) + stride(shape.vocab + kMaxAddedTokens));
  for (const int width : widths) floats += options.limits.tokens * stride(width);
  floats += options.limits.tokens * cpu::ExpertRunner::floats_for_token(shape);
  floats += options.limits.tokens * cpu::rounded_stride_bytes(shape.most_inputs()) / sizeof(float);
  // Each thread has a row of logits, and some strips of unpacked weights.
  constexpr size_t kUnpacked = cpu::kPanelStrips * cpu::StripMatrix::kBlockBytes / sizeof(float);
  floats += cpu::threads_of(options) * (stride(shape.vocab) + (options.packed_inputs > 0 ? kUnpacked : 0));
  // Packed matrices may take operands of their own, of under three bytes.
  floats += size_t{3} * options.limits.tokens * std::max(shape.experts.chosen, 1) * options.packed_inputs /
            sizeof(float);
  return {.page_bytes = cpu::page_bytes_of(options), .workspace_bytes = floats * sizeof(float)};
}

std::vector<std::string> cpu_instruction_sets() {
  std::vector<std::string> names;
  for (const cpu::Simd* simd : cpu::preferred_simd()) names.emplace_back(simd->name);
  return names;
}

}  // namespace troupe::kernels
