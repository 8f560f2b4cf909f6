#include "tests/peft/harness/comparison.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "runtime/adapter/build_pack.h"
#include "runtime/adapter/import.h"
#include "runtime/adapter/pack_bytes.h"
#include "tests/support/files.h"
#include "tests/support/random_drafts.h"

namespace troupe::test {
namespace {

// Troupe rounds no more than PyTorch does in bf16. The factor allows for a sample of a hundred errors.
constexpr double kRootMeanSquareInNoises = 2;

// Gathers the errors of one adapter's replies.
class Judge {
 public:
  Judge(const std::string& adapter, const Expected& expected, Verdict& verdict)
      : adapter_(adapter), expected_(expected), verdict_(verdict) {}

  void compare(const ExpectedCase& wanted, const Reply& reply, bool scored_prompt) {
    prompt_length_ = wanted.prompt.size();
    if (reply.error) return differ(reply.error->what());
    verdict_.cached_tokens[adapter_] += reply.cached_tokens;
    const size_t scored = scored_prompt ? wanted.prompt_logprobs.size() : 0;
    if (reply.tokens.size() != scored + wanted.tokens.size()) {
      return differ(fmt::format("{} tokens came back", reply.tokens.size()));
    }
    for (size_t i = 0; i < scored; ++i) {
      if (!compare_token(reply.tokens[i], i + 1, wanted.prompt[i + 1], wanted.prompt_logprobs[i])) return;
    }
    for (size_t i = 0; i < wanted.tokens.size(); ++i) {
      const ScoredToken& token = reply.tokens[scored + i];
      if (!compare_token(token, prompt_length_ + i, wanted.tokens[i], wanted.logprobs[i])) return;
      compare_alternatives(token, wanted.top_tokens[i], wanted.top_logprobs[i]);
    }
  }

  // Catches a small error that is everywhere, which the tolerance lets pass.
  void compare_overall() {
    const double error = std::sqrt(squares_ / count_);
    if (error <= kRootMeanSquareInNoises * expected_.noise) return;
    verdict_.differences +=
        fmt::format("{}: the root mean square error is {:.4f}, and PyTorch's in bf16 {}\n", adapter_, error,
                    expected_.noise);
  }

 private:
  bool compare_token(const ScoredToken& got, int position, TokenId token, float logprob) {
    if (got.position == position && got.token == token)
      return compare_logprob(position, got.logprob, logprob);
    differ(fmt::format("token {} at {}, not {} at {}", got.token, got.position, token, position));
    return false;
  }

  // Near-ties may swap places, so values go by place, and by token where both sides list it.
  void compare_alternatives(const ScoredToken& got, const std::vector<TokenId>& tokens,
                            const std::vector<float>& logprobs) {
    if (got.top.size() != tokens.size()) return differ(fmt::format("{} alternatives", got.top.size()));
    for (size_t place = 0; place < tokens.size(); ++place) {
      const auto [token, logprob] = got.top[place];
      const size_t listed = std::ranges::find(tokens, token) - tokens.begin();
      compare_logprob(got.position, logprob, logprobs[place]);
      if (listed != place)
        compare_logprob(got.position, logprob, logprobs[std::min(listed, tokens.size() - 1)]);
    }
  }

  bool compare_logprob(int position, double got, double wanted) {
    const double error = std::abs(got - wanted);
    squares_ += error * error;
    ++count_;
    ++verdict_.logprobs;
    verdict_.worst = std::max(verdict_.worst, error / expected_.tolerance);
    if (error <= expected_.tolerance) return true;
    differ(fmt::format("log-probability {:.4f} at {}, not {:.4f} ± {}", got, position, wanted,
                       expected_.tolerance));
    return false;
  }

  void differ(std::string_view how) {
    verdict_.differences += fmt::format("{}, prompt of {}: {}\n", adapter_, prompt_length_, how);
  }

  const std::string& adapter_;
  const Expected& expected_;
  Verdict& verdict_;
  int prompt_length_ = 0;
  double squares_ = 0;
  int count_ = 0;
};

}  // namespace

std::vector<std::string> reference_models() {
  std::vector<std::string> models;
  for (const auto& file : std::filesystem::directory_iterator(source_path("tests/data/answers"))) {
    models.push_back(file.path().stem());
  }
  std::ranges::sort(models);
  return models;
}

std::string test_device() {
  const char* device = std::getenv("TROUPE_TEST_DEVICE");
  return device ? device : "cpu";
}

Comparison::Comparison(const ComparisonSetup& setup)
    : answers_(read_answers(setup.model)), copies_(setup.copies) {
  if (!setup.adapters.empty()) {
    std::map<std::string, Expected> chosen;
    for (const std::string& adapter : setup.adapters) chosen[adapter] = answers_.at(adapter);
    answers_ = std::move(chosen);
  }
  const Architecture model = setup.architecture ? *setup.architecture : model_architecture(setup.model);
  const auto weights = open_checkpoint(model_folder(setup.model), model);
  engine_ = setup.make_engine ? setup.make_engine(model, *weights, setup.options)
                              : std::make_unique<Engine>(model, *weights, setup.options, setup.make_backend);
  const auto add = [&](const std::string& adapter, const AdapterContent& content) {
    // Through the forms in which it travels between nodes.
    const Pack pack =
        build_pack(AdapterContent(std::string(content.bytes())), model, *weights, engine_->host_allocator());
    packs_[adapter] = std::make_shared<const Pack>(open_pack(pack.storage, pack.bytes.size(), model));
  };
  for (const auto& [adapter, expected] : answers_) {
    if (adapter == kBase) continue;
    add(adapter, expected.blend ? make_blend(setup.model, *expected.blend, model)
                                : import_adapter(adapter_folder(setup.model, adapter)));
  }
  for (const auto& [adapter, folder] : setup.other_adapters) add(adapter, import_adapter(folder));
}

Verdict Comparison::run(bool score_prompts) {
  std::vector<EngineRequest> requests;
  for (int copy = 0; copy < copies_; ++copy) {
    for (const auto& [adapter, expected] : answers_) {
      for (const ExpectedCase& one : expected.cases) {
        requests.push_back({.tokens = one.prompt,
                            .max_new_tokens = static_cast<int>(one.tokens.size()),
                            .adapter = adapter == kBase ? kBase : fmt::format("{}#{}", adapter, copy),
                            .sampling = {.temperature = 0},
                            .top_logprobs = static_cast<int>(one.top_tokens[0].size()),
                            .score_prompt = score_prompts});
        if (!drafts_) continue;
        std::vector<TokenId> whole = one.prompt;
        whole.insert(whole.end(), one.tokens.begin(), one.tokens.end());
        requests.back().draft_source =
            std::make_shared<RandomDrafts>(whole, expected.vocab, next_id_ + requests.size());
      }
    }
  }
  const std::vector<Reply> replies = serve(std::move(requests));

  Verdict verdict;
  auto reply = replies.begin();
  for (int copy = 0; copy < copies_; ++copy) {
    for (const auto& [adapter, expected] : answers_) {
      Judge judge(adapter, expected, verdict);
      for (const ExpectedCase& one : expected.cases) judge.compare(one, *reply++, score_prompts);
      judge.compare_overall();
    }
  }
  return verdict;
}

Verdict Comparison::run_with_drafts() {
  Verdict all;
  drafts_ = true;
  for (int round = 0; round < 4; ++round) all.differences += run(false).differences;
  drafts_ = false;
  const EngineStats stats = engine_->stats();
  if (stats.accepted_tokens == 0 || stats.accepted_tokens == stats.drafted_tokens)
    all.differences +=
        fmt::format("{} of {} draft tokens were accepted", stats.accepted_tokens, stats.drafted_tokens);
  return all;
}

std::vector<Reply> Comparison::serve(std::vector<EngineRequest> requests) {
  const RequestId first_id = next_id_;
  for (EngineRequest& request : requests) {
    request.id = next_id_++;
    request.prompt_length = static_cast<int>(request.tokens.size());
    if (request.adapter == kBase) request.adapter.clear();
    engine_->submit(std::move(request));
  }
  std::vector<Reply> replies(requests.size());
  while (engine_->busy()) {
    const EngineEvents events = engine_->step();
    for (const std::string& name : events.wanted_adapters) {
      engine_->provide_adapter(name, packs_.at(name.substr(0, name.find('#'))));
    }
    for (const RequestUpdate& update : events.updates) {
      Reply& reply = replies.at(update.id - first_id);
      reply.tokens.insert(reply.tokens.end(), update.tokens.begin(), update.tokens.end());
      reply.cached_tokens = update.cached_tokens;
      reply.error = update.error;
      reply.values = update.values;
    }
  }
  return replies;
}

}  // namespace troupe::test
