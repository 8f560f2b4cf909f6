#include "cluster/http/generation.h"

#include <fmt/core.h>
#include <spdlog/spdlog.h>

#include "actors/tenancy/rights.h"

namespace troupe::http {
namespace {

constexpr size_t kMaxKeptBytes = 512 << 20;  // of one call's answers
constexpr size_t kMemoryPerJsonByte = 4;     // roughly, for a token
constexpr size_t kBytesOfValue = 32;         // of a vector: as a float, and as text
constexpr size_t kShortAnswerTokens = 16;

size_t memory_of(const std::vector<client::Token>& tokens) {
  size_t bytes = tokens.size() * sizeof(client::Token);
  for (const client::Token& token : tokens) {
    bytes += token.delta.size() + token.piece.bytes.size() + token.piece.text.size();
    for (const client::Piece& piece : token.top)
      bytes += sizeof piece + piece.bytes.size() + piece.text.size();
  }
  return bytes;
}

size_t memory_of(const client::Update& update) {
  const size_t values = update.finish ? update.finish->values.size() : 0;
  return memory_of(update.prompt) + memory_of(update.tokens) + values * kBytesOfValue;
}

// The copies of a request's lists and stop strings, and its matcher.
size_t memory_of_lists(const client::Request& request) {
  constexpr size_t kBytesForEachByte = 8;
  size_t bytes = 4 * list_bytes(request);
  for (const std::string& stop : request.stop)
    bytes += kBytesForEachByte * stop.size() + request.n * sizeof(uint32_t);
  return bytes;
}

// A request's answers take the seeds from this one on. It has 52 bits, which any reader of JSON keeps.
uint64_t next_seed(const Call& call, int answers) {
  constexpr uint64_t kSpread = 0x9E3779B97F4A7C15;
  return (*call.options->seed * kSpread >> 12) + call.services->seeds_given.fetch_add(answers);
}

double seconds_between(Clock::time_point from, Clock::time_point to) {
  return std::chrono::duration<double>(to - from).count();
}

// A call's generations, from submitting them to the end of the reply.
class Run {
 public:
  Run(Call& call, std::vector<client::Request> requests, Delivery delivery, std::unique_ptr<Writer> writer)
      : call_(call),
        metrics_(call.services->metrics),
        requests_(std::move(requests)),
        delivery_(delivery),
        writer_(std::move(writer)),
        n_(requests_[0].n),
        body_bytes_(call.held()),
        adapter_(requests_[0].blend                      ? "(blend)"
                 : call.is_base(requests_[0].model.name) ? call.services->base
                                                         : requests_[0].model.name) {
    call.traffic->adapter = excerpt(adapter_);
  }

  ~Run() {
    if (unfinished_ > 0) cancel();
    if (!started_ || unfinished_ == 0) return;
    metrics_.count_abort(unfinished_);
    for (size_t index = 0; index < progress_.size(); ++index) {
      const Progress& progress = progress_[index];
      if (progress.tokens > 0 && !progress.finished)
        count_tokens(static_cast<int>(index), progress.prompt_tokens, progress.tokens);
    }
  }

  void submit() {
    const int attempt = ++attempt_;
    choices_.assign(requests_.size() * n_, {});
    progress_.assign(choices_.size(), {});
    unfinished_ = unstarted_ = static_cast<int>(choices_.size());
    for (int prompt = 0; prompt < std::ssize(requests_); ++prompt) {
      running_.push_back(call_.cluster().generate(
          requests_[prompt], call_.on_loop<client::Update>([this, attempt, prompt](client::Update& update) {
            if (attempt == attempt_) receive(prompt, update);
          })));
    }
  }

 private:
  struct Progress {
    int prompt_tokens = 0;
    int tokens = 0;
    bool finished = false;
    std::optional<Clock::time_point> last_token_at;
  };

  void cancel() {
    for (const client::Generation& generation : std::exchange(running_, {})) generation.cancel();
  }

  void receive(int prompt, client::Update& update) {
    if (update.failure) throw explain(*update.failure);
    const int index = prompt * n_ + update.choice;
    if (update.start) {
      keep(update.start->prompt_token_ids.size() * sizeof(client::TokenId));
      progress_.at(index).prompt_tokens = static_cast<int>(update.start->prompt_token_ids.size());
      choices_.at(index) = {.index = index, .prompt = prompt, .start = *std::exchange(update.start, {})};
      --unstarted_;
    }
    undelivered_.emplace_back(index, std::move(update));
    // Nothing is written until every prompt has been accepted, so that a refusal gets its own status.
    if (unstarted_ > 0) return;
    if (!started_ && !on_one_version()) return start_over();
    if (!started_) start();

    size_t bytes = 0;
    for (const auto& each : undelivered_) bytes += memory_of(each.second);
    call_.run_sized(delivery_ == Delivery::events ? bytes / kMemoryPerJsonByte : 0, [this] {
      for (auto& each : std::exchange(undelivered_, {})) deliver(choices_.at(each.first), each.second);
      if (unfinished_ == 0) finish();
    });
  }

  Problem explain(const client::Failure& failure) const {
    Problem problem(failure);
    // For the caller, a name that the hub refuses is an unknown name. An outage stays one.
    const bool looked_up =
        !started_ && failure.field == "model" && requests_[0].model.source == "hf://" + adapter_;
    if (!looked_up || problem.status != 403) return problem;
    return {404,
            fmt::format("no adapter is named '{}', and the hub gave none: {}", excerpt(adapter_),
                        failure.message),
            "model"};
  }

  // False if the adapter was replaced between two of the prompts.
  bool on_one_version() const {
    return std::ranges::all_of(choices_, [&](const Choice& choice) {
      return choice.start.fingerprint == choices_[0].start.fingerprint;
    });
  }

  void start_over() {
    undelivered_.clear();
    cancel();
    submit();
  }

  void start() {
    // The rate limit is checked again, since many calls may have been let in before any was counted.
    int64_t prompt_tokens = 0;
    for (size_t index = 0; index < progress_.size(); index += n_)
      prompt_tokens += progress_[index].prompt_tokens;
    call_.spend_tokens_if_any_left(prompt_tokens);
    started_ = true;
    // A grammar may yet be refused by its worker, and should get its own status too.
    const bool may_be_refused = requests_[0].constraint || choices_[0].start.calls_are_bound;
    requests_ = {};
    for (const std::string& warning : choices_[0].start.warnings) {
      call_.warn(warning);
      spdlog::warn("request {} to {}: {}", call_.id(), dump(excerpt(adapter_)), warning);
    }
    call_.log["model"] = adapter_;
    call_.log["fingerprint"] = call_.traffic->fingerprint = choices_[0].start.fingerprint;
    call_.traffic->adapter = adapter_;
    if (choices_[0].start.version > 0) call_.log["version"] = choices_[0].start.version;
    if (delivery_ == Delivery::events && !may_be_refused) call_.begin_events();
  }

  void deliver(Choice& choice, client::Update& update) {
    for (client::Token& token : update.tokens) {
      choice.text += token.delta;
      for (client::Piece& piece : token.top) piece.logprob = std::max(piece.logprob, kLeastLogprob);
    }
    if (update.finish) choice.finish = *update.finish;
    measure(choice, update);
    if (delivery_ == Delivery::events) {
      writer_->stream(call_, choice, update);
    } else {
      keep(memory_of(update));
      std::ranges::move(update.prompt, std::back_inserter(choice.prompt_tokens));
      std::ranges::move(update.tokens, std::back_inserter(choice.tokens));
    }
    if (update.finish) --unfinished_;
    delivered_tokens_ += update.tokens.size();
    if (delivered_tokens_ > (delivery_ == Delivery::events ? 0 : kShortAnswerTokens)) call_.give_way();
  }

  void keep(size_t bytes) {
    if ((kept_bytes_ += bytes) > kMaxKeptBytes) {
      throw Problem(400,
                    fmt::format("the answers take more than {} MiB to hold; stream them, or ask for fewer "
                                "answers, tokens or log-probabilities",
                                kMaxKeptBytes >> 20));
    }
    call_.hold(bytes);
  }

  void finish() {
    // LoRAX's gateways bill by these. They are lost if the reply has begun.
    const int prompt = call_.log.value("prompt_tokens", 0),
              generated = call_.log.value("generated_tokens", 0);
    call_.add_header("X-Prompt-Tokens", std::to_string(prompt));
    call_.add_header("X-Generated-Tokens", std::to_string(generated));
    call_.add_header("X-Total-Tokens", std::to_string(prompt + generated));
    // Each answer may repeat its prompt.
    call_.run_sized(kept_bytes_ / kMemoryPerJsonByte + body_bytes_ * n_,
                    [this] { writer_->finish(call_, std::exchange(choices_, {})); });
  }

  void measure(const Choice& choice, const client::Update& update) {
    const auto now = Clock::now();
    const double elapsed = seconds_between(call_.began(), now);
    Progress& progress = progress_[choice.index];
    if (!update.tokens.empty()) {
      progress.tokens += static_cast<int>(update.tokens.size());
      call_.spend_tokens(std::ssize(update.tokens));
      const auto last = std::exchange(progress.last_token_at, now);
      last ? metrics_.time_tokens(seconds_between(*last, now), update.tokens.size())
           : metrics_.time_first_token(adapter_, elapsed);
      if (!call_.traffic->first_token_seconds) {
        call_.traffic->first_token_seconds = elapsed;
        call_.log["first_token_ms"] = std::lround(elapsed * 1000);
      }
    }
    if (!update.finish) return;
    progress.finished = true;
    metrics_.count_answer(adapter_, choice.finish, elapsed);
    call_.traffic->finished_tokens += choice.finish.generated_tokens;
    call_.traffic->steps += choice.finish.steps;
    count_tokens(choice.index, choice.finish.prompt_tokens, choice.finish.generated_tokens);
  }

  void count_tokens(int index, int prompt, int generated) {
    if (index % n_ != 0) prompt = 0;  // a prompt counts once
    metrics_.count_tokens(adapter_, call_.tenant->name, prompt, generated);
    call_.traffic->tokens += generated;
    call_.log["prompt_tokens"] = call_.log.value("prompt_tokens", 0) + prompt;
    call_.log["generated_tokens"] = call_.log.value("generated_tokens", 0) + generated;
  }

  Call& call_;
  Metrics& metrics_;
  std::vector<client::Request> requests_;  // until they have started
  const Delivery delivery_;
  const std::unique_ptr<Writer> writer_;
  const int n_;
  const size_t body_bytes_;
  const std::string adapter_;  // as logs and metrics name it

  int attempt_ = 0;
  bool started_ = false;
  int unstarted_ = 0;
  int unfinished_ = 0;
  std::vector<client::Generation> running_;
  std::vector<std::pair<int, client::Update>> undelivered_;  // each with its choice's index
  size_t kept_bytes_ = 0;
  size_t delivered_tokens_ = 0;
  std::vector<Choice> choices_;
  std::vector<Progress> progress_;
};

}  // namespace

size_t list_bytes(const client::Request& request) {
  size_t bytes = request.allowed_token_ids.size() * sizeof(client::TokenId) + request.prediction.size();
  for (const std::string& word : request.bad_words) bytes += sizeof(std::string) + word.size();
  if (const auto& constraint = request.constraint) {
    bytes += constraint->text.size() + constraint->whitespace_pattern.size();
    for (const std::string& choice : constraint->choices) bytes += sizeof(std::string) + choice.size();
  }
  return bytes;
}

void add_template_defaults(const Call& call, client::Prompt& prompt) {
  if (!prompt.chat || call.options->chat_template_kwargs.empty()) return;
  Json variables = Json::parse(call.options->chat_template_kwargs);
  std::string& own = prompt.chat->template_kwargs;
  if (!own.empty()) variables.update(parse_json(own, "chat_template_kwargs"));
  own = dump(variables);
}

void generate(Call& call, std::vector<client::Request> requests, Delivery delivery,
              std::unique_ptr<Writer> writer) {
  const Tenant& tenant = *call.tenant;
  call.hold(requests.size() * memory_of_lists(requests[0]));
  for (client::Request& request : requests) {
    call.require_use(request.model.name, "model");
    if (request.blend) {
      for (const client::BlendPart& part : request.blend->parts) call.require_use(part.model.name, "model");
    }
    request.id = call.id();
    add_template_defaults(call, request.prompt);
    if (call.options->seed && !request.sampling.seed) request.sampling.seed = next_seed(call, request.n);
    request.processed_logprobs = call.options->logprobs_mode == "processed";
    request.file_defaults.from_base = call.options->generation_config == "auto";
    if (call.options->generation_config == "ignore") request.file_defaults = {};
    request.continues_call = &request != &requests[0];
    // So that the prompts stay on one side of a split.
    if (request.user.empty() && requests.size() > 1)
      request.user = std::to_string(call.began().time_since_epoch().count());
    // The length keeps one tenant from choosing a salt that spells another's.
    if (!tenant.name.empty()) {
      request.cache_salt = fmt::format("{}:{}{}", tenant.name.size(), tenant.name, request.cache_salt);
    }
  }
  const auto run = std::make_shared<Run>(call, std::move(requests), delivery, std::move(writer));
  call.work = run;
  if (delivery != Delivery::whole) call.keep_alive(delivery == Delivery::events);
  run->submit();
}

void reply_with_choices(Call& call, const Json& head, const std::vector<Choice>& choices,
                        const std::function<Json(const Choice&)>& describe, const char* name) {
  std::string text = dump(head);
  text.pop_back();
  text += fmt::format(R"(,"{}":[)", name);
  for (const Choice& choice : choices) {
    if (choice.index > 0) text += ',';
    text += dump(describe(choice));
  }
  call.reply_dumped(std::move(text += "]}"));
}

client::Model model_or_source(const std::string& name) {
  if (name.starts_with('/') || name.starts_with("hf://") || name.starts_with("s3://")) return {name, name};
  // The hub would take models/a/b for a/b, which a tenant with the pattern models/* may not use.
  const bool hub_id = match_wildcards("*/*", name) && !name.starts_with('.') && !name.starts_with("models/");
  return {name, hub_id ? "hf://" + name : ""};
}

}  // namespace troupe::http
