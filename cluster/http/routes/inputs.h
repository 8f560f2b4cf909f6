#pragma once

// The request fields that several dialects share.

#include "cluster/http/generation.h"

namespace troupe::http {

inline constexpr int kMaxTopLogprobs = 20;
inline constexpr size_t kMaxBlendedAdapters = 16;

// Absent or empty: the base model.
client::Model read_model(Fields& fields);
// The three penalties, the seed and the stop strings. Settings that are left out give way to the model's
// file.
void read_penalties_and_stops(Fields& fields, client::Request& request);
// All of vLLM's sampling fields, but for the length and log-probabilities.
void read_sampling(Fields& fields, client::Request& request);
// Refuses `field` if `n` answers would together repeat too much of prompts that are `bytes` long.
void check_echo_size(const Fields& fields, std::string_view field, size_t bytes, int n);
// The messages, the tools and the template's options.
client::Chat read_chat(Fields& fields);

}  // namespace troupe::http
