#include "bench/gpu/driver.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "kernels/random.h"
#include "runtime/adapter/pack_bytes.h"

namespace troupe::bench {
namespace {

// Of variance 1.
std::vector<float> unit_values(size_t count, uint64_t seed) {
  std::vector<float> values(count);
  const uint64_t key = kernels::mix_bits(seed);
  for (size_t i = 0; i < count; ++i) {
    values[i] = std::sqrt(12.0F) * (kernels::sampling_uniform(key, static_cast<int>(i)) - 0.5F);
  }
  return values;
}

// Each update is about a third as large as the base's output.
kernels::PackWriter random_pack(const Architecture& model, int rank) {
  const size_t widest = std::max(model.shape.hidden, model.shape.intermediate);
  const std::vector<float> values = unit_values((rank + 1) * widest + 2 * model.modules.size(), rank);
  kernels::PackWriter writer(model.shape.sites, model.shape.vocab);
  for (int site = 0; site < model.shape.sites; ++site) {
    const Module& module = model.modules[site];
    if (module.kind != ModuleKind::linear) continue;
    writer.set_low_rank(
        site, rank, 0.3F / std::sqrt(static_cast<float>(rank * module.columns)),
        std::span(values).subspan(site, static_cast<size_t>(rank) * module.columns),
        std::span(values).subspan(widest + 2 * site, static_cast<size_t>(rank) * module.rows));
  }
  return writer;
}

}  // namespace

Driver::Driver(const Architecture& model, const std::string& device, size_t pool_bytes)
    : model_(model),
      engine_(model, *random_weights(model, 0),
              {.device = device, .pool_bytes = pool_bytes, .prefix_cache = false, .speculation = false}) {}

const std::shared_ptr<const Pack>& Driver::pack(int rank) {
  std::shared_ptr<const Pack>& pack = packs_[rank];
  if (!pack)
    pack = std::make_shared<Pack>(seal_pack(random_pack(model_, rank), {}, engine_.host_allocator()));
  return pack;
}

const Answer& Driver::submit(Adapter adapter, EngineRequest request) {
  request.id = next_id_++;
  request.prompt_length = static_cast<int>(request.tokens.size());
  request.sampling.seed = request.id;
  if (adapter.rank != 0) request.adapter = fmt::format("{}-{}", adapter.rank, adapter.number);
  const Answer& answer = answers_[request.id] = {adapter, request.tokens};
  engine_.submit(std::move(request));
  return answer;
}

const Answer& Driver::start(Adapter adapter, int prompt_tokens, int new_tokens, kernels::Sampling sampling) {
  std::vector<TokenId> prompt(prompt_tokens);
  uint64_t state = next_id_;
  for (TokenId& token : prompt)
    token = static_cast<TokenId>((state = kernels::mix_bits(state)) % model_.shape.vocab);
  return submit(adapter, {.tokens = prompt, .max_new_tokens = new_tokens, .sampling = sampling});
}

double Driver::step() {
  const auto began = std::chrono::steady_clock::now();
  const EngineEvents events = engine_.step();
  for (const std::string& name : events.wanted_adapters) engine_.provide_adapter(name, pack(std::stoi(name)));
  for (const RequestUpdate& update : events.updates) {
    if (update.error) throw Error(*update.error);
    Answer& answer = answers_.at(update.id);
    answer.scored.insert(answer.scored.end(), update.tokens.begin(), update.tokens.end());
    answer.ended = update.finish != FinishReason::none;
  }
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
}

double Driver::run_until_ended() {
  double seconds = 0;
  while (!std::ranges::all_of(answers_, [](const auto& entry) { return entry.second.ended; }))
    seconds += step();
  return seconds;
}

void Driver::clear() {
  for (const auto& [id, answer] : answers_) engine_.cancel(id);
  while (engine_.busy()) step();
  answers_.clear();
}

double Driver::largest_error(const Answer& answer) {
  std::vector<TokenId> tokens = answer.prompt;
  for (const ScoredToken& scored : answer.scored) tokens.push_back(scored.token);
  const Answer& own = submit(answer.adapter, {.tokens = tokens, .sampling = kGreedy, .score_prompt = true});
  run_until_ended();
  double largest = 0;
  for (const ScoredToken& scored : answer.scored) {
    const double error = std::abs(scored.logprob - own.scored.at(scored.position - 1).logprob);
    largest = std::max(largest, std::isfinite(error) ? error : 1e9);
  }
  clear();
  return largest;
}

}  // namespace troupe::bench
