#pragma once
// The dialects' ways to say what an answer must fit. A request may use one.

#include "cluster/http/generation.h"

namespace troupe::http {

// `structured_outputs`, and the older guided_* fields.
void read_vllm_constraint(Fields& fields, client::Request& request);
// An object with a `type`: OpenAI's response_format and text.format, Anthropic's format, or LoRAX's.
void read_format(Fields& fields, std::string_view name, client::Request& request);
void read_tgi_grammar(Fields& parameters, client::Request& request);

}  // namespace troupe::http
