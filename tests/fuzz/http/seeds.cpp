#include "tests/fuzz/http/seeds.h"

#include <fmt/core.h>

namespace troupe::fuzz {
namespace {

const std::string kSampling = R"("temperature": 0.5, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "seed": -7,
  "repetition_penalty": 1.1, "frequency_penalty": 1, "presence_penalty": -1, "logit_bias": {"5": -100},
  "stop": ["end"], "stop_token_ids": [2], "ignore_eos": true, "include_stop_str_in_output": true,
  "skip_special_tokens": false, "truncate_prompt_tokens": 9, "best_of": 1, "min_tokens": 1,
  "bad_words": ["no"], "allowed_token_ids": [1, 2],
  "use_beam_search": false, "length_penalty": 1, "priority": 0)";

const std::string kChat = R"("messages": [{"role": "developer", "content": "Be brief", "name": null},
  {"role": "user", "content": [{"type": "text", "text": "Rain?"}]},
  {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{\"city\": \"Zürich\"}"}}]}],
  "tools": [{"type": "function", "function": {"name": "f", "strict": false, "parameters": {}}}],
  "chat_template_kwargs": {"mood": "calm"}, "add_generation_prompt": false, "continue_final_message": true)";

// Each request plainly, with a key, and with each kind of trouble.
std::vector<std::string> vary(const std::vector<std::pair<std::string, std::string>>& requests) {
  std::vector<std::string> seeds;
  for (const auto& [start, body] : requests) {
    for (const char* headers :
         {R"(x-answer: Yes <tool_call>{"name": "f", "arguments": {"a": "}"}}</tool_call> )",
          "x-answer: <|python_tag|>{\"name\": \"f\", \"parameters\": {}};\nauthorization: Bearer key",
          "x-answer: é\nx-slow: 1\nx-replaced: 1\nx-request-id: 42\nhost: localhost\norigin: "
          "http://localhost",
          "x-answer: short\nx-fail-at: 9999\nx-leave-at: 9999"}) {
      seeds.push_back(fmt::format("{}\n{}\n\n{}", start, headers, body));
    }
  }
  return seeds;
}

}  // namespace

std::vector<std::string> openai_seeds() {
  return vary({
      {"POST /v1/completions", R"({"model": "sql", "prompt": "The", "max_tokens": null, )" + kSampling + "}"},
      {"POST /v1/completions", R"({"prompt": ["a é", [1, 2]], "n": 2, "echo": true, "logprobs": 2,
        "max_tokens": 0, "suffix": "", "return_token_ids": true, "cache_salt": "s", "user": "u"})"},
      {"POST /v1/completions", R"({"prompt": [1, 2], "stream": true, "echo": true, "logprobs": 20,
        "stream_options": {"include_usage": true, "continuous_usage_stats": true}, "request_id": "r",
        "return_tokens_as_token_ids": true, "add_special_tokens": false})"},
      {"POST /v1/chat/completions", R"({"model": "org/repo", "logprobs": true, "top_logprobs": 2,
        "tool_choice": "auto", "parallel_tool_calls": false, "max_completion_tokens": 9, )" +
                                        kChat + "}"},
      {"POST /v1/chat/completions", R"({"stream": true, "n": 2, "return_token_ids": true, "metadata": {},
        "response_format": {"type": "text"}, "modalities": ["text"], "service_tier": "auto", )" +
                                        kChat + "}"},
      {"GET /v1/models", ""},
      {"HEAD /v1/models/org%2Frepo", ""},
  });
}

std::vector<std::string> agent_seeds() {
  const std::string response = R"("instructions": "Be brief", "input": [{"role": "user", "content": "Rain?"},
    {"type": "reasoning", "id": "r", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
    {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_text", "text": "No"}]}],
    "tools": [{"type": "function", "name": "f", "strict": true, "parameters": {"properties": {"a": {}}}}],
    "reasoning": {"effort": "low"}, "include": [], "max_output_tokens": 9})";
  const std::string message = R"("system": [{"type": "text", "text": "Be brief", "cache_control": {}}],
    "messages": [{"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm", "signature": ""},
    {"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "No", "is_error": true}]}],
    "tools": [{"name": "f", "input_schema": {}}], "thinking": {"type": "enabled", "budget_tokens": 4}})";
  return vary({
      {"POST /v1/responses", R"({"tool_choice": {"type": "function", "name": "f"}, )" + response},
      {"POST /v1/responses",
       R"({"stream": true, "text": {"format": {"type": "json_schema", "schema": {}}}, )" + response},
      {"POST /v1/messages",
       R"({"max_tokens": 9, "stop_sequences": ["end"], "tool_choice": {"type": "any"}, )" + message},
      {"POST /v1/messages",
       R"({"max_tokens": 9, "stream": true, "structured_outputs": {"choice": ["a"]}, )" + message},
      {"POST /v1/messages/count_tokens",
       R"({"output_config": {"format": {"type": "json_object"}}, )" + message},
  });
}

std::vector<std::string> vllm_seeds() {
  return vary({
      {"POST /v1/load_lora_adapter", R"({"lora_name": "sql", "lora_path": "/a/b", "load_inplace": true})"},
      {"POST /v1/unload_lora_adapter", R"({"lora_name": "sql"})"},
      {"POST /pause?mode=keep&clear_cache=false", ""},
      {"POST /abort_requests", R"({"request_ids": ["cmpl-a", "b"]})"},
      {"GET /server_info?config_format=json", ""},
      {"POST /classify", R"({"model": "sql", "input": ["a é", [1, 2]]})"},
      {"POST /v1/embeddings", R"({"input": "The", "dimensions": 1, "encoding_format": "base64"})"},
      {"POST /inference/v1/generate", R"({"token_ids": [1, 2], "output_mode": "text",
          "sampling_params": {"top_k": 3, "logprobs": 2, "prompt_logprobs": 1}})"},
      {"POST /tokenize", R"({"model": "sql", "prompt": "The", "return_token_strs": true})"},
      {"POST /tokenize", R"({"add_special_tokens": true, )" + kChat + "}"},
      {"POST /detokenize", R"({"model": "hf://a/b", "tokens": [84, 200, 0]})"},
      {"POST /v1/adapters", R"({"name": "sql", "source": "s3://a/b", "replace": true})"},
      {"POST /v1/adapters", R"({"name": "sql", "blend": {"method": "ties", "density": 0.5,
        "majority_sign": "total", "parts": [{"adapter": "org/a", "weight": 0.5}]}})"},
      {"POST /v1/adapters\ncontent-type: multipart/form-data; boundary=\"b\"",
       "--b\r\nContent-Disposition: form-data; name=name\r\n\r\nsql\r\n"
       "--b\r\nContent-Disposition: form-data; name=\"replace\"\r\n\r\nTrue\r\n"
       "--b\r\nContent-Disposition: form-data; name=file; filename=\"a/b.json\"\r\n\r\n{}\r\n--b--\r\n"},
      {"POST /v1/adapters/org/a/rollback", R"({"version": 1})"},
      {"GET /v1/adapters?after=a+%41&limit=1", ""},
      {"GET /v1/adapters/sql", ""},
      {"DELETE /v1/adapters/sql", ""},
      {"POST /v1/adapters/sql/traffic", R"({"weights": {"2": 90, "3": 10}})"},
      {"POST /v1/adapters/sql/note", R"({"version": 1, "note": "better"})"},
      {"GET /v1/usage?since=2026-01-01&format=csv", ""},
      {"GET /v1/audit?subject=sql&limit=5", ""},
      {"GET /v1/tenant", ""},
      {"GET /v1/status", ""},
      {"GET /metrics", ""},
      {"GET /assets/icon.svg", ""},
  });
}

std::vector<std::string> lorax_seeds() {
  return vary({
      {"POST /generate", R"({"inputs": "The", "parameters": {"adapter_id": "sql", "adapter_source": "local",
        "max_new_tokens": 8, "decoder_input_details": true, "return_k_alternatives": 2, "truncate": 5,
        "return_full_text": true, "best_of": 1, "typical_p": 1, "watermark": false}})"},
      {"POST /generate_stream", R"({"inputs": "The", "add_special_tokens": true, "parameters": {
        "details": true, "do_sample": true, "temperature": 2, "top_k": 3, "top_p": 0.5, "seed": 1,
        "stop": "end", "repetition_penalty": 2, "ignore_eos_token": true}})"},
      {"POST /", R"({"inputs": "The", "stream": false, "parameters": {"merged_adapters": {
        "ids": ["sql", "org/repo"], "weights": [1, 0.5], "merge_strategy": "ties", "density": 0.5,
        "majority_sign_method": "frequency"}}})"},
      {"GET /info", ""},
  });
}

std::vector<std::string> triton_seeds() {
  return vary({
      {"POST /v2/models/base/generate",
       R"({"text_input": "The", "id": "i", "parameters": {"lora_name": "sql", )" + kSampling + "}}"},
      {"POST /v2/models/org/repo/versions/1/generate_stream", R"({"text_input": "The", "stream": "true",
        "exclude_input_in_output": true, "return_finish_reason": true, "return_num_input_tokens": true,
        "return_num_output_tokens": true, "return_logprobs": false})"},
      {"POST /v2/models/base/generate_stream", R"({"text_input": "The",
        "sampling_parameters": "{\"n\": \"2\", \"max_tokens\": 8, \"temperature\": \"0.5\"}"})"},
      {"GET /v2/models/base/versions/1/ready", ""},
      {"GET /v2", ""},
  });
}

}  // namespace troupe::fuzz
