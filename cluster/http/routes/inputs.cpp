#include "cluster/http/routes/inputs.h"

#include <fmt/core.h>

#include <charconv>

#include "cluster/http/routes/constraints.h"
#include "runtime/common/sha256.h"

namespace troupe::http {
namespace {

// Each prompt of a request gets a copy of these, so they are kept small.
constexpr size_t kMaxStopTokens = 1024;
constexpr size_t kMaxAllowedTokens = 16384;
constexpr size_t kMaxBadWords = 1024;
constexpr size_t kMaxBadWordBytes = 256;

constexpr int kMaxChoices = 128;
constexpr size_t kMaxAnswers = 1024;  // prompts times n
// Each answer builds its own tables to search for the stop strings.
constexpr size_t kMaxStopBytesOfAllAnswers = 8 << 20;
constexpr size_t kMaxListBytesOfAllPrompts = 8 << 20;
constexpr size_t kMaxEchoBytes = 64 << 20;

std::vector<client::LogitBias> read_logit_bias(Fields& fields) {
  std::vector<client::LogitBias> biases;
  auto map = fields.object("logit_bias");
  if (!map) return biases;
  for (const auto& item : map->json().items()) {
    const std::string& key = item.key();
    client::TokenId token = -1;
    if (std::from_chars(key.data(), key.data() + key.size(), token).ptr != key.data() + key.size() ||
        token < 0) {
      fields.refuse("logit_bias", fmt::format("has the key '{}', which is not a token id", excerpt(key)));
    }
    biases.push_back({token, static_cast<float>(map->number(key, -100, 100).value_or(0))});
  }
  return biases;
}

}  // namespace

client::Model locate_adapter(const std::string& id, const std::string& source) {
  if (source == "hub" || id.starts_with('/') || id.starts_with("s3://")) return model_or_source(id);
  return {id, source == "local" ? id : ""};
}

std::string read_adapter_source(Fields& fields) {
  return fields.one_of("adapter_source", {"hub", "local", "s3"}).value_or("hub");
}

client::Model read_model(Fields& fields) {
  return locate_adapter(fields.text("model", kMaxNameBytes).value_or(""), read_adapter_source(fields));
}

int read_truncation(Fields& fields) {
  const std::optional<int> kept = fields.integer("truncate_prompt_tokens", client::kTruncateToFit);
  if (kept == 0) fields.refuse("truncate_prompt_tokens", "must be at least 1, or -1 for as many as fit");
  return kept.value_or(0);
}

void read_penalties_and_stops(Fields& fields, client::Request& request) {
  client::Sampling& sampling = request.sampling;
  sampling.repetition_penalty = fields.positive("repetition_penalty", 100).value_or(1);
  sampling.frequency_penalty = fields.number("frequency_penalty", -2, 2).value_or(0);
  sampling.presence_penalty = fields.number("presence_penalty", -2, 2).value_or(0);
  sampling.seed = fields.seed("seed");
  request.stop = fields.texts("stop", kMaxStops, kMaxStopBytes);
  request.file_defaults = {.temperature = !fields.find("temperature"),
                           .top_k = !fields.find("top_k"),
                           .top_p = !fields.find("top_p"),
                           .min_p = true,
                           .repetition_penalty = !fields.find("repetition_penalty")};
}

void read_sampling(Fields& fields, client::Request& request) {
  read_penalties_and_stops(fields, request);
  client::Sampling& sampling = request.sampling;
  sampling.temperature = fields.number("temperature", 0, 100).value_or(1);
  sampling.top_k = std::max(0, fields.integer("top_k", -1).value_or(0));
  sampling.top_p = fields.positive("top_p", 1).value_or(1);
  sampling.min_p = fields.number("min_p", 0, 1).value_or(0);
  request.file_defaults.min_p = !fields.find("min_p");
  sampling.logit_bias = read_logit_bias(fields);
  request.n = fields.integer("n", 1, kMaxChoices).value_or(1);
  request.priority = fields.integer("priority", std::numeric_limits<int>::min()).value_or(0);
  request.stop_token_ids = fields.token_ids("stop_token_ids", kMaxStopTokens);
  request.min_tokens =
      fields.integer("min_tokens", 0).value_or(fields.integer("min_new_tokens", 0).value_or(0));
  request.bad_words = fields.texts("bad_words", kMaxBadWords, kMaxBadWordBytes);
  request.allowed_token_ids = fields.token_ids("allowed_token_ids", kMaxAllowedTokens);
  if (request.allowed_token_ids.empty() && fields.find("allowed_token_ids"))
    fields.refuse("allowed_token_ids", "can't be empty");
  request.ignore_eos = fields.boolean("ignore_eos").value_or(fields.flag("ignore_eos_token"));
  request.include_stop = fields.flag("include_stop_str_in_output");
  request.skip_special_tokens = fields.boolean("skip_special_tokens").value_or(true);
  request.prompt.truncate = read_truncation(fields);
  read_vllm_constraint(fields, request);

  fields.unsupported("best_of", std::to_string(request.n));
}

std::vector<client::Request> one_for_each_prompt(Fields& fields, const char* name,
                                                 const client::Request& shared) {
  const Json* given = fields.find(name);
  if (!given || given->empty()) fields.refuse(name, "is needed, and can't be empty");
  const bool several = given->is_array() && !given->front().is_number();
  const size_t count = several ? given->size() : 1;
  if (count * shared.n > kMaxAnswers) {
    fields.refuse(name, fmt::format("asks for {} answers; the limit is {}", count * shared.n, kMaxAnswers));
  }
  size_t stop_bytes = 0;
  for (const std::string& stop : shared.stop) stop_bytes += stop.size();
  if (const size_t answers = count * shared.n; stop_bytes > kMaxStopBytesOfAllAnswers / answers) {
    fields.refuse("stop", fmt::format("may have {} bytes in all for {} answers",
                                      kMaxStopBytesOfAllAnswers / answers, answers));
  }
  if (list_bytes(shared) * count > kMaxListBytesOfAllPrompts)
    fields.refuse(
        name,
        "has too many prompts for a schema, prediction, bad_words and allowed_token_ids of this length");
  std::vector<client::Request> requests(count, shared);
  for (size_t i = 0; i < count; ++i) {
    const Json& prompt = several ? (*given)[i] : *given;
    if (prompt.is_string()) {
      requests[i].prompt.text = prompt.get<std::string>();
    } else if (prompt.is_array() && !prompt.empty()) {
      requests[i].prompt.token_ids = fields.token_ids_in(name, prompt);
    } else {
      fields.refuse(name, "must be a string, a list of token ids, or a list of either");
    }
  }
  return requests;
}

std::string read_request_id(const Call& call, Fields& fields, client::Request& request) {
  const std::string id = fields.text("request_id").value_or(call.id());
  // A longer one can't be aborted by name.
  if (id.size() <= kMaxRequestIdBytes) request.handle = id;
  return excerpt(id);
}

void check_echo_size(const Fields& fields, std::string_view field, size_t bytes, int n) {
  if (bytes * n <= kMaxEchoBytes) return;
  fields.refuse(field,
                fmt::format("would repeat more than {} MiB of prompt in the reply", kMaxEchoBytes >> 20));
}

void read_user_and_salt(Fields& fields, client::Request& request) {
  request.cache_salt = fields.text("cache_salt", 256).value_or("");
  // vLLM's is a label. LMDeploy's is a number, and names a session that it keeps.
  if (const auto id = fields.json().find("session_id"); id != fields.json().end() && id->is_string())
    fields.find("session_id");
  // Hashed, since it may be long and personal.
  if (const std::string user = fields.text("user").value_or(""); !user.empty())
    request.user = sha256_hex(user);
}

void read_openai_labels(Fields& fields) {
  fields.one_of("service_tier", {"auto", "default"});
  fields.object("metadata");
  fields.text("safety_identifier");
}

}  // namespace troupe::http
