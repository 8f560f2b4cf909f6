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

void report_added(Call& call, const client::Adapter& added) {
  std::string text = fmt::format("Success: LoRA adapter '{}' added successfully.", added.name);
  for (const std::string& warning : added.warnings) text += "\nWarning: " + warning;
  call.log["fingerprint"] = added.fingerprint;
  call.exchange().reply(200, "text/plain; charset=utf-8", text);
}

bool may_lie_elsewhere(const client::Failure& failure) {
  return failure.kind == client::FailureKind::not_found || failure.kind == client::FailureKind::forbidden;
}

// As in vLLM, OWNER/NAME is on the hub unless it is a folder.
void add_from_folder_or_hub(Call& call, const client::NewAdapter& adapter) {
  using Added = client::Result<client::Adapter>;
  client::NewAdapter from_hub = adapter;
  from_hub.source = model_or_source(adapter.source).source;
  const bool hub_id =
      from_hub.source == "hf://" + adapter.source && std::ranges::count(adapter.source, '/') == 1;
  const auto settle = [&call](const client::Failure& as_folder, Added& added) {
    if (added.ok()) return report_added(call, added.value());
    client::Failure failure = may_lie_elsewhere(added.failure()) ? as_folder : added.failure();
    failure.message =
        fmt::format("as a folder: {}; as a hub id: {}", as_folder.message, added.failure().message);
    throw Problem(failure);
  };
  call.cluster().add_adapter(adapter, call.on_loop<Added>([&call, from_hub, hub_id, settle](Added& added) {
    if (added.ok() || !hub_id || !may_lie_elsewhere(added.failure()))
      return report_added(call, added.value());
    call.cluster().add_adapter(from_hub, call.on_loop<Added>(std::bind_front(settle, added.failure())));
  }));
}

void load_lora_adapter(Call& call, Fields& fields) {
  client::NewAdapter adapter{.name = fields.nonempty_text("lora_name"),
                             .source = fields.nonempty_text("lora_path", kMaxNameBytes),
                             .replace = fields.flag("load_inplace"),
                             .confined = true};
  refuse_the_rest(fields);
  call.require_name(adapter.name, "lora_name");
  call.log["model"] = excerpt(adapter.name);
  add_from_folder_or_hub(call, adapter);
}

void unload_lora_adapter(Call& call, Fields& fields) {
  const std::string name = fields.nonempty_text("lora_name");
  refuse_the_rest(fields);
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

// LoRAX's form, in which each token has its place in the text, in characters.
Json lorax_tokens(const client::Tokenized& result, std::string_view text) {
  const auto begins_character = [](char byte) { return (byte & 0xC0) != 0x80; };
  Json tokens = Json::array();
  int64_t characters = 0;
  for (const client::Piece& piece : result.pieces) {
    std::string_view own = piece.bytes;
    // A tokenizer may add a space, or a token, that the text lacks.
    if (own.starts_with(' ') && !text.starts_with(own)) own.remove_prefix(1);
    if (!text.starts_with(own)) own = {};
    const int64_t start = characters - (!own.empty() && !begins_character(own[0]));
    characters += std::ranges::count_if(own, begins_character);
    text.remove_prefix(own.size());
    tokens.push_back({{"id", piece.id}, {"text", piece.text}, {"start", start}, {"stop", characters}});
  }
  return tokens;
}

void tokenize(Call& call, Fields& fields) {
  client::Model model = read_model(fields);
  client::Prompt prompt{.add_special_tokens = fields.boolean("add_special_tokens")};
  const bool lorax = !fields.find("messages") && !fields.find("prompt") && fields.find("inputs");
  if (fields.find("messages")) {
    prompt.chat = read_chat(fields);
    add_template_defaults(call, prompt);
  } else if (auto text = fields.text(lorax ? "inputs" : "prompt")) {
    prompt.text = std::move(*text);
  } else {
    fields.refuse("prompt", "or messages is needed");
  }
  const bool with_pieces = fields.flag("return_token_strs") || lorax;
  if (with_pieces && call.held() > kMaxSpelledPromptBytes) {
    fields.refuse(lorax ? "inputs" : "return_token_strs",
                  fmt::format("needs a request of at most {} bytes", kMaxSpelledPromptBytes));
  }
  refuse_the_rest(fields);
  call.require_use(model.name, "model");
  call.traffic.reset();
  const auto answer = [&call, with_pieces, lorax,
                       text = lorax ? prompt.text : ""](client::Tokenized& result) {
    const size_t bytes = result.token_ids.size() * (lorax ? 64 : 8);
    call.run_sized(bytes, [&call, with_pieces, lorax, text, result = std::move(result)] {
      call.reply(lorax ? lorax_tokens(result, text) : tokenized_json(result, with_pieces));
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
