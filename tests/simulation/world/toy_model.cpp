#include "tests/simulation/world/toy_model.h"

#include <deque>

#include "kernels/direct_pages.h"
#include "runtime/adapter/build_pack.h"
#include "runtime/adapter/pack_bytes.h"
#include "runtime/common/json.h"
#include "runtime/common/sha256.h"
#include "runtime/store/importer.h"
#include "tests/simulation/world/world.h"
#include "tests/support/files.h"

namespace troupe::simulation {
namespace {

using namespace kernels;

uint64_t toy_kv(uint64_t adapter, size_t position, TokenId token) {
  return mix_bits(mix_bits(adapter + position) + token);
}

TokenId toy_choice(uint64_t sum_of_kv, uint64_t seed) {
  return static_cast<TokenId>(mix_bits(sum_of_kv + seed) % toy_model().architecture.shape.vocab);
}

std::map<std::string, uint64_t>& checksums_by_fingerprint() {
  static std::map<std::string, uint64_t> checksums{{"base", 0}};
  return checksums;
}

std::string toy_weights(int number, int rank) {
  Json header = Json::object();
  std::string data;
  const auto add = [&](const std::string& name, int rows, int columns) {
    const size_t first = data.size();
    for (int i = 0; i < rows * columns; ++i) data += {static_cast<char>(number), '\x3c'};
    header[name] = {{"dtype", "BF16"}, {"shape", {rows, columns}}, {"data_offsets", {first, data.size()}}};
  };
  for (const int layer : {0, 1}) {
    const std::string module = fmt::format("base_model.model.model.layers.{}.self_attn.q_proj", layer);
    add(module + ".lora_A.weight", rank, 64);
    add(module + ".lora_B.weight", 256, rank);
  }
  const std::string text = header.dump();
  const uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + text + data;
}

class ToyBackend final : public Backend, private DirectPages {
 public:
  explicit ToyBackend(std::shared_ptr<HostMemory> memory) : memory_(std::move(memory)) {}

  MemoryInfo memory() const override { return {size_t{1} << 32, size_t{1} << 32}; }
  size_t page_bytes() const override { return kToyPageBytes; }
  void create_pool(int pages) override { pages_.resize(pages); }

  HostBytes allocate_host(size_t bytes) override {
    memory_->bytes += bytes;
    ++memory_->blocks;
    const HostBytes block = allocate_plain(bytes);
    return {block.get(), [block, bytes, memory = memory_](const std::byte*) {
              memory->bytes -= bytes;
              --memory->blocks;
            }};
  }

  void start_copy(std::span<const std::byte> source, std::span<const PageId> pages) override {
    const uint64_t checksum = tile_checksum(source);
    for (const PageId page : pages) pages_.at(page).fill(checksum);
    ++copies_;
  }
  uint64_t finished_copies() override { return copies_; }
  DirectPages& direct_pages() override { return *this; }
  bool asynchronous() const override { return false; }

  void submit(const StepPlan& plan, const std::function<void()>&) override {
    std::vector<uint64_t> sums(plan.tokens.size());
    for (const SequenceSlice& slice : plan.slices) write_kv(plan, slice, sums);
    chosen_.assign(plan.samples.size(), {});
    for (size_t row = 0; row < chosen_.size(); ++row)
      chosen_[row].chosen.token = toy_choice(sums[plan.samples[row].token], plan.samples[row].sampling.seed);
    uncollected_.push_back(chosen_);
  }

  void apply_masks(std::span<const MaskWord>) override {}

  std::vector<SampleResult> collect() override {
    std::vector<SampleResult> results = std::move(uncollected_.front());
    uncollected_.pop_front();
    return results;
  }

  // It has no weights, and never runs the decoder.
  std::shared_ptr<const Matrix> load_matrix(int, int, const RowReader&) override { return nullptr; }
  std::shared_ptr<const Matrix> load_packed(const PackedMatrix&, const PackedReader&) override {
    return nullptr;
  }
  std::shared_ptr<const Vector> load_vector(std::span<const float>) override { return nullptr; }
  std::unique_ptr<Activations> make_activations(int) override { return nullptr; }
  void join_group(std::shared_ptr<Peers>) override {}
  void embed(const Embedding&, Activations&) override {}
  void add_positions(const Embedding&, Activations&) override {}
  void norm(const Norm&, Activations&, Activations&) override {}
  void add_norm(const Norm&, Activations&, Activations&, Activations&) override {}
  void linear(const Linear&, Activations&, Activations&) override {}
  void all_reduce(Activations&) override {}
  void attend(const Attention&, Activations&, Activations&) override {}
  void activate(Activation, Activations&, Activations&) override {}
  void recur(const Recurrence&, Activations&, Activations&, Activations&, Activations&) override {}
  void mix_experts(const Experts&, Activations&, Activations&, Activations&) override {}
  void gate_layer_input(const LayerInput&, Activations&, Activations&, Activations&, Activations&) override {}
  void sample(const Head&, Activations&) override {}

 private:
  // No transfer lands in its pages.
  bool on_gpu() const override { return true; }
  std::byte* data() const override { return nullptr; }
  void attach_thread() const override {}
  uint64_t checksum(Runs) override { return 0; }
  void read(Runs, std::byte*) override {}

  // Zero for the base. Pages that don't agree give what no adapter has.
  uint64_t adapter_of(const StepPlan& plan, int token) const {
    for (const AdapterSegment& segment : plan.segments) {
      if (token < segment.first_token || token >= segment.first_token + segment.token_count) continue;
      const uint64_t checksum = pages_.at(plan.pages[segment.first_page])[0];
      for (const PageId page : std::span(plan.pages).subspan(segment.first_page, segment.page_count)) {
        if (std::ranges::count(pages_.at(page), checksum) != kPageTokens) return 1;
      }
      return checksum;
    }
    return 0;
  }

  // Also gives each of the slice's tokens the sum of the KV up to it.
  void write_kv(const StepPlan& plan, const SequenceSlice& slice, std::vector<uint64_t>& sums) {
    const uint64_t adapter = adapter_of(plan, slice.first_token);
    uint64_t sum = 0;
    for (int position = 0; position < slice.first_position + slice.token_count; ++position) {
      uint64_t& kv = pages_.at(plan.pages[slice.first_page + position / kPageTokens])[position % kPageTokens];
      const int index = slice.first_token + position - slice.first_position;
      if (position >= slice.first_position) {
        const TokenId token = plan.tokens[index];
        kv = toy_kv(adapter, position, token < 0 ? chosen_.at(pending_row(token)).chosen.token : token);
        sums[index] = sum + kv;
      }
      sum += kv;
    }
  }

  const std::shared_ptr<HostMemory> memory_;
  std::vector<std::array<uint64_t, kPageTokens>> pages_;
  uint64_t copies_ = 0;
  std::vector<SampleResult> chosen_;  // by the last step
  std::deque<std::vector<SampleResult>> uncollected_;
};

}  // namespace

const BaseModel& toy_model() {
  static const BaseModel model = read_base_model(
      {.front = true, .model_folder = test::source_path("tests/data/models/llama"), .workers = {{}}});
  return model;
}

const ToyAdapter& toy_adapter(int number) {
  static const test::TempFolder shelf;
  static std::map<int, ToyAdapter> adapters;
  const auto [entry, is_new] = adapters.try_emplace(number);
  ToyAdapter& adapter = entry->second;
  if (!is_new) return adapter;

  const int rank = 1 + number % 3 * 16;
  const Json config = {{"peft_type", "LORA"},
                       {"task_type", "CAUSAL_LM"},
                       {"r", rank},
                       {"lora_alpha", rank},
                       {"target_modules", {"q_proj"}}};
  shelf.write(fmt::format("{}/adapter_model.safetensors", number), toy_weights(number, rank));
  adapter.folder = shelf.write(fmt::format("{}/adapter_config.json", number), config.dump()).parent_path();
  const BaseModel& model = toy_model();
  const std::string content(
      Importer(model.architecture, {}).import_source(adapter.folder, {}).content.bytes());
  adapter.fingerprint = sha256_hex(content);
  adapter.checksum = tile_checksum(
      build_pack(AdapterContent(content), model.architecture, *model.weights, allocate_plain).tiles);
  checksums_by_fingerprint()[adapter.fingerprint] = adapter.checksum;
  return adapter;
}

client::TokenId next_toy_token(const std::string& fingerprint, uint64_t seed,
                               std::span<const client::TokenId> before) {
  const uint64_t adapter = checksums_by_fingerprint().at(fingerprint);
  uint64_t sum = 0;
  for (size_t position = 0; position < before.size(); ++position)
    sum += toy_kv(adapter, position, before[position]);
  return toy_choice(sum, seed);
}

std::unique_ptr<Backend> make_toy_backend(const std::shared_ptr<HostMemory>& memory) {
  return std::make_unique<ToyBackend>(memory);
}

}  // namespace troupe::simulation
