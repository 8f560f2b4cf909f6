// vLLM's own routes. Its request fields are in inputs.cpp, and /health and /metrics in monitoring.cpp.

#include <fmt/core.h>

#include "cluster/http/route.h"
#include "cluster/http/routes/inputs.h"

namespace troupe::http {
namespace {

// These two replies are many times as long as their requests.
constexpr size_t kMaxSpelledPromptBytes = 1 << 20;
constexpr size_t kMaxDetokenized = 1 << 20;

// vLLM calls a taken name a bad request, and has its own names for the fields.
ErrorReply vllm_adapter_error(const Problem& problem) {
  std::string field = problem.field;
  if (field == "name" || field == "model") field = "lora_name";
  if (field == "source") field = "lora_path";
  if (problem.status != 409) return openai_error({problem.status, problem.what(), field});
  return openai_error({400, fmt::format("{} (load_inplace replaces it)", problem.what()), "lora_name"});
}

void load_lora_adapter(Call& call, Fields& fields) {
  client::NewAdapter adapter{.name = fields.nonempty_text("lora_name"),
                             .source = fields.nonempty_text("lora_path", kMaxNameBytes),
                             .replace = fields.flag("load_inplace"),
                             .confined = true};
  fields.refuse_unknown();
  call.require_name(adapter.name, "lora_name");
  call.log["model"] = excerpt(adapter.name);
  call.cluster().add_adapter(std::move(adapter), call.then<client::Adapter>([&call](client::Adapter& added) {
    std::string text = fmt::format("Success: LoRA adapter '{}' added successfully.", added.name);
    for (const std::string& warning : added.warnings) text += "\nWarning: " + warning;
    call.log["fingerprint"] = added.fingerprint;
    call.exchange().reply(200, "text/plain; charset=utf-8", text);
  }));
}

void unload_lora_adapter(Call& call, Fields& fields) {
  const std::string name = fields.nonempty_text("lora_name");
  fields.refuse_unknown();
  call.require_name(name, "lora_name");
  call.log["model"] = excerpt(name);
  call.cluster().remove_adapter(name, call.then<client::Done>([&call, name](client::Done&) {
    call.exchange().reply(200, "text/plain; charset=utf-8",
                          fmt::format("Success: LoRA adapter '{}' removed successfully.", name));
  }));
}

Json tokenized_json(const client::Tokenized& result, bool with_pieces) {
  Json pieces = with_pieces ? Json::array() : Json();
  for (const client::Piece& piece : result.pieces) pieces.push_back(piece.text);
  return {{"count", result.token_ids.size()},
          {"max_model_len", result.max_context},
          {"tokens", result.token_ids},
          {"token_strs", std::move(pieces)}};
}

void tokenize(Call& call, Fields& fields) {
  client::Model model = read_model(fields);
  client::Prompt prompt{.add_special_tokens = fields.boolean("add_special_tokens")};
  if (fields.find("messages")) {
    prompt.chat = read_chat(fields);
  } else if (auto text = fields.text("prompt")) {
    prompt.text = std::move(*text);
  } else {
    fields.refuse("prompt", "or messages is needed");
  }
  const bool with_pieces = fields.flag("return_token_strs");
  if (with_pieces && call.held() > kMaxSpelledPromptBytes) {
    fields.refuse("return_token_strs",
                  fmt::format("needs a request of at most {} bytes", kMaxSpelledPromptBytes));
  }
  fields.refuse_unknown();
  call.require_use(model.name, "model");
  call.traffic.reset();
  const auto answer = [&call, with_pieces](client::Tokenized& result) {
    const size_t bytes = result.token_ids.size() * 8;
    call.run_sized(bytes, [&call, with_pieces, result = std::move(result)] {
      call.reply(tokenized_json(result, with_pieces));
    });
  };
  call.cluster().tokenize(std::move(model), std::move(prompt), with_pieces,
                          call.then<client::Tokenized>(answer));
}

void detokenize(Call& call, Fields& fields) {
  client::Model model = read_model(fields);
  if (!fields.find("tokens")) fields.refuse("tokens", "is needed");
  std::vector<client::TokenId> ids = fields.token_ids("tokens", kMaxDetokenized);
  fields.refuse_unknown();
  call.require_use(model.name, "model");
  call.traffic.reset();
  const auto answer = [&call](std::string& text) {
    const size_t bytes = text.size();
    call.run_sized(bytes, [&call, text = std::move(text)] { call.reply({{"prompt", text}}); });
  };
  call.cluster().detokenize(std::move(model), std::move(ids), false, call.then<std::string>(answer));
}

void show_version(Call& call, Fields&) { call.reply({{"version", TROUPE_VERSION}}); }

}  // namespace

std::vector<Route> vllm_routes() {
  return {{"POST", "/v1/load_lora_adapter", Access::admin, load_lora_adapter, vllm_adapter_error},
          {"POST", "/v1/unload_lora_adapter", Access::admin, unload_lora_adapter, vllm_adapter_error},
          {"POST", "/tokenize", Access::metered, tokenize, openai_error},
          {"POST", "/detokenize", Access::metered, detokenize, openai_error},
          {"GET", "/version", Access::open, show_version, openai_error}};
}

}  // namespace troupe::http
