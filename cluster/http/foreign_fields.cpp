#include "cluster/http/foreign_fields.h"

#include <fmt/core.h>

#include "cluster/http/fields.h"

namespace troupe::http {
namespace {

constexpr std::string_view kAny = ForeignFields::kAnyValue;

constexpr ForeignFields kForeignFields[] = {
    {"prompt_cache_retention prompt_cache_key cache_control", kAny,
     "the prefix cache keeps what it has room for"},
    {"stream_interval", kAny, "a stream sends all that is ready"},
    {"media_io_kwargs mm_processor_kwargs mm_payload return_mm_kwargs", kAny, "images and audio are refused"},
    {"max_tool_calls", kAny, "the server hosts no tools"},
    {"lora_int_id", kAny, "an adapter is known by its name"},
    {"is_3d_lora_weight", kAny, "an adapter's tensors show their layout"},
    {"repetition_ngram_threshold routed_experts_prompt_start", kAny, "it tunes a feature that is refused"},

    {"session_id", "-1", "send the whole conversation, and the prefix cache skips what it has seen"},
    {"store", "false", "nothing is kept, so send the whole conversation each time"},
    {"previous_input_messages", "[]", "send the whole conversation as input"},
    {"use_beam_search early_stopping", "false", "ask for several answers with n"},
    {"include_reasoning", "true", "only chat completions can leave the thinking out"},
    {"thinking_token_budget", "-1", "only chat completions and /v1/messages take a budget for thinking"},
    {"length_penalty", "1", "use min_tokens and max_tokens"},
    {"typical_p", "1", "use top_p or min_p"},
    {"repetition_ngram_size", "0", "use repetition_penalty"},
    {"repetition_detection", "null", "use repetition_penalty"},
    {"watermark watermarking", "false", "no watermark is made"},
    {"spaces_between_special_tokens", "true", "text is decoded as the tokenizer does it"},
    {"truncation_side", R"("left")", "the end of a prompt is kept, so cut it yourself to keep its beginning"},
    {"suffix", R"("")", "write the model's own marks for a gap into the prompt"},
    {"echo return_prompt_text return_token_offsets", "false", "use return_token_ids, or /tokenize"},
    {"logprob_token_ids", "[]", "ask for alternatives with logprobs or top_logprobs"},
    {"return_logprob", "false", "use logprobs"},
    {"return_routed_experts enable_response_messages", "false", "a reply has only tokens and their scores"},
    {"modalities", R"(["text"])", "only text is served"},
    {"image_data prompt_embeds", "null", "send text or token ids"},
    {"input_ids", "null", "send token ids as the prompt of /v1/completions"},
    {"do_preprocess", "true", "use /v1/completions for a prompt with no template"},
    {"apply_chat_template", "false", "use /v1/chat/completions"},
    {"chat_template", "null", "give the adapter its own template, or start the server with --chat-template"},
    {"tool_prompt", R"("")", "put it in a system message"},
    {"api_token", R"("")", "private adapters are fetched with the server's HF_TOKEN"},
    {"kv_transfer_params ec_transfer_params", "{}", "each worker prefills and decodes"},
    {"vllm_xargs", "{}", "the server runs no plugins"},
};

const ForeignFields* row_of_field(const std::string& name) {
  const std::string spaced = ' ' + name + ' ';
  for (const ForeignFields& row : kForeignFields) {
    if (fmt::format(" {} ", row.names).find(spaced) != std::string::npos) return &row;
  }
  return nullptr;
}

}  // namespace

std::string ForeignFields::verdict() const {
  if (harmless == kAnyValue) return fmt::format("is accepted, and not needed: {}", remark);
  return fmt::format("is not supported{}: {}",
                     harmless == "null" ? "" : fmt::format(", except as {}", harmless), remark);
}

std::span<const ForeignFields> foreign_fields() { return kForeignFields; }

void refuse_the_rest(Fields& fields) {
  for (const std::string& name : fields.unheard()) {
    const ForeignFields* row = name.find(' ') == std::string::npos ? row_of_field(name) : nullptr;
    if (!row) break;
    if (row->harmless == kAny) {
      fields.find(name);
    } else if (!fields.is_harmless(name, row->harmless)) {
      fields.refuse(name, row->verdict());
    }
  }
  fields.refuse_unknown();
}

}  // namespace troupe::http
