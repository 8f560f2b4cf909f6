#include "cluster/http/generation.h"

#include <fmt/core.h>

namespace troupe::http {
namespace {

constexpr auto kKeepAlivePeriod = std::chrono::seconds(5);

double seconds_between(Clock::time_point from, Clock::time_point to) {
  return std::chrono::duration<double>(to - from).count();
}

class Run {
 public:
  Run(Call& call, std::vector<client::Request> requests, Delivery delivery, std::unique_ptr<Writer> writer)
      : call_(call),
        metrics_(call.services->metrics),
        requests_(std::move(requests)),
        delivery_(delivery),
        writer_(std::move(writer)),
        n_(requests_[0].n),
        adapter_(requests_[0].blend                      ? "(blend)"
                 : call.is_base(requests_[0].model.name) ? call.services->base
                                                         : requests_[0].model.name) {}

  ~Run() {
    if (unfinished_ > 0) cancel();
    if (started_ && unfinished_ > 0) metrics_.count_abort(unfinished_);
  }

  void submit() {
    const int attempt = ++attempt_;
    choices_.assign(requests_.size() * n_, {});
    last_token_at_.assign(choices_.size(), std::nullopt);
    unfinished_ = unstarted_ = static_cast<int>(choices_.size());
    for (int prompt = 0; prompt < std::ssize(requests_); ++prompt) {
      running_.push_back(call_.cluster().generate(
          requests_[prompt], call_.on_loop<client::Update>([this, attempt, prompt](client::Update& update) {
            if (attempt == attempt_) receive(prompt, update);
          })));
    }
  }

  void keep_alive() {
    Exchange& exchange = call_.exchange();
    if (delivery_ == Delivery::events) {
      call_.begin_events();
      return exchange.write(": keep-alive\n\n");
    }
    if (exchange.status() == 0) exchange.begin(kJsonType);
    exchange.write(" ");
  }

 private:
  void cancel() {
    for (const client::Generation& generation : std::exchange(running_, {})) generation.cancel();
  }

  void receive(int prompt, client::Update& update) {
    if (update.failure) throw explain(*update.failure);
    const int index = prompt * n_ + update.choice;
    if (started_) return deliver(choices_.at(index), update);

    // Nothing is written until every prompt has been accepted, so that a refusal gets its own status.
    if (update.start) {
      choices_.at(index) = {.index = index, .prompt = prompt, .start = *update.start};
      --unstarted_;
    }
    held_.emplace_back(index, std::move(update));
    if (unstarted_ == 0) start();
  }

  Problem explain(const client::Failure& failure) const {
    Problem problem(failure);
    // For the caller, a name that the hub can't supply is an unknown name.
    const bool looked_up =
        !started_ && failure.field == "model" && requests_[0].model.source == "hf://" + adapter_;
    if (!looked_up || (problem.status != 403 && problem.status != 503)) return problem;
    return {404,
            fmt::format("no adapter is named '{}', and the hub gave none: {}", excerpt(adapter_),
                        failure.message),
            "model"};
  }

  void start() {
    auto held = std::exchange(held_, {});
    const std::string& fingerprint = choices_[0].start.fingerprint;
    if (std::ranges::any_of(choices_,
                            [&](const Choice& choice) { return choice.start.fingerprint != fingerprint; })) {
      // The adapter was replaced between two of the prompts.
      cancel();
      return submit();
    }
    started_ = true;
    requests_ = {};
    call_.log["model"] = adapter_;
    call_.log["fingerprint"] = fingerprint;
    if (delivery_ == Delivery::events) call_.begin_events();
    for (auto& [index, update] : held) deliver(choices_[index], update);
  }

  void deliver(Choice& choice, client::Update& update) {
    for (const client::Token& token : update.tokens) choice.text += token.delta;
    if (update.finish) choice.finish = *update.finish;
    measure(choice, update);
    if (delivery_ == Delivery::events) {
      writer_->stream(call_, choice, update);
    } else {
      std::ranges::move(update.prompt, std::back_inserter(choice.prompt_tokens));
      std::ranges::move(update.tokens, std::back_inserter(choice.tokens));
    }
    if (update.finish && --unfinished_ == 0) writer_->finish(call_, choices_);
  }

  void measure(const Choice& choice, const client::Update& update) {
    const auto now = Clock::now();
    const double elapsed = seconds_between(call_.began(), now);
    if (!update.tokens.empty()) {
      const auto last = std::exchange(last_token_at_[choice.index], now);
      last ? metrics_.time_tokens(seconds_between(*last, now), update.tokens.size())
           : metrics_.time_first_token(adapter_, elapsed);
      if (!last) call_.log.emplace("first_token_ms", std::lround(elapsed * 1000));
    }
    if (!update.finish) return;
    metrics_.count_answer(adapter_, call_.tenant->name, choice.finish, elapsed);
    const int prompt_tokens = choice.index % n_ == 0 ? choice.finish.prompt_tokens : 0;
    call_.log["prompt_tokens"] = call_.log.value("prompt_tokens", 0) + prompt_tokens;
    call_.log["generated_tokens"] = call_.log.value("generated_tokens", 0) + choice.finish.generated_tokens;
  }

  Call& call_;
  Metrics& metrics_;
  std::vector<client::Request> requests_;  // until they have started
  const Delivery delivery_;
  const std::unique_ptr<Writer> writer_;
  const int n_;
  const std::string adapter_;  // as logs and metrics name it

  int attempt_ = 0;
  bool started_ = false;
  int unstarted_ = 0;
  int unfinished_ = 0;
  std::vector<client::Generation> running_;
  std::vector<std::pair<int, client::Update>> held_;
  std::vector<Choice> choices_;
  std::vector<std::optional<Clock::time_point>> last_token_at_;
};

}  // namespace

void generate(Call& call, std::vector<client::Request> requests, Delivery delivery,
              std::unique_ptr<Writer> writer) {
  const Tenant& tenant = *call.tenant;
  for (client::Request& request : requests) {
    call.require_use(request.model.name, "model");
    if (request.blend) {
      for (const client::BlendPart& part : request.blend->parts) call.require_use(part.model.name, "model");
    }
    request.id = call.id();
    request.tenant = tenant.name;
    request.tenant_weight = static_cast<float>(tenant.weight);
    // The length keeps one tenant from choosing a salt that spells another's.
    if (!tenant.name.empty()) {
      request.cache_salt = fmt::format("{}:{}{}", tenant.name.size(), tenant.name, request.cache_salt);
    }
  }
  const auto run = std::make_shared<Run>(call, std::move(requests), delivery, std::move(writer));
  call.work = run;
  if (delivery != Delivery::whole)
    call.exchange().on_silence(kKeepAlivePeriod, [&run = *run] { run.keep_alive(); });
  run->submit();
}

client::Model model_or_source(const std::string& name) {
  if (name.starts_with('/') || name.starts_with("hf://") || name.starts_with("s3://")) return {name, name};
  const bool hub_id = match_wildcards("*/*", name) && !name.starts_with('.');
  return {name, hub_id ? "hf://" + name : ""};
}

}  // namespace troupe::http
