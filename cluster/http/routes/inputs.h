#pragma once

// The request fields that several dialects share.

#include "cluster/http/foreign_fields.h"
#include "cluster/http/generation.h"
#include "kernels/step.h"

namespace troupe::http {

using kernels::kMaxTopLogprobs;

inline constexpr size_t kMaxRequestIdBytes = 1024;
inline constexpr size_t kMaxBlendedAdapters = 16;
inline constexpr size_t kMaxStops = 64;
inline constexpr size_t kMaxStopBytes = 1024;
inline constexpr size_t kMaxChatItems = 16384;  // messages, tools, or one message's parts or calls

// Absent or empty: the base model. As in LoRAX, adapter_source may say where a new name is looked for.
client::Model read_model(Fields& fields);
// As LoRAX finds an adapter, whose source is hub, local or s3.
client::Model locate_adapter(const std::string& id, const std::string& source);
std::string read_adapter_source(Fields& fields);
int read_truncation(Fields& fields);
// The three penalties, the seed and the stop strings. Settings that are left out give way to the model's
// file.
void read_penalties_and_stops(Fields& fields, client::Request& request);
// All of vLLM's sampling fields and its constraints, but for the length and log-probabilities.
void read_sampling(Fields& fields, client::Request& request);
// The field holds a string, a list of token ids, or a list of either.
std::vector<client::Request> one_for_each_prompt(Fields& fields, const char* name,
                                                 const client::Request& shared);
// Returns what the reply calls the request.
std::string read_request_id(const Call& call, Fields& fields, client::Request& request);
// Refuses `field` if `n` answers would together repeat too much of prompts that are `bytes` long.
void check_echo_size(const Fields& fields, std::string_view field, size_t bytes, int n);
void read_user_and_salt(Fields& fields, client::Request& request);
// Labels and hints that can't change an answer.
void read_openai_labels(Fields& fields);

// The rest is in chat_inputs.cpp.

// The messages, the tools and the template's options, as in OpenAI's chat completions.
client::Chat read_chat(Fields& fields);
void read_tool_choice(Fields& fields, client::Chat& chat);
// Both of those, from another dialect's request. Its thinking is always kept apart.
client::Chat read_translated_chat(const Json& translation);

// A string, or the texts of a list of parts. `read_rest` reads each part's other fields.
std::string joined_text(Fields& holder, const char* name, void (*read_rest)(Fields& part));
// On the wire a call's arguments are JSON text. Templates expect the object.
Json read_arguments(Fields& function);
// A tool that has its name at the top, as a chat has it.
Json function_tool(Fields& tool, const char* schema_name);

}  // namespace troupe::http
