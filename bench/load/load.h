#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

// Puts load on any OpenAI-compatible server, through streamed /v1/completions.
namespace troupe::load {

// Uniform, with both ends included.
struct Range {
  int low = 0;
  int high = 0;
};

// The defaults are S-LoRA's trace. The same options always give the same requests.
struct Options {
  std::string url = "http://127.0.0.1:8000";  // with or without /v1
  std::string api_key;
  std::vector<std::string> models;  // the most popular first; empty: all that /v1/models lists
  double zipf = 1;                  // model k, from 1, is asked in proportion to 1 / k^zipf; 0 is uniform
  bool round_robin = false;         // the models in turn, instead

  int requests = 200;
  double rate = 0;      // Poisson arrivals a second; 0: a new request whenever one ends
  int concurrency = 0;  // the most requests in flight; 0: 16, or with a rate, 4,096
  Range input_tokens{8, 512};
  Range output_tokens{8, 512};
  Range token_ids{10, 255};   // prompts are drawn from these, which any vocabulary has
  bool text_prompts = false;  // one short word for each token, for a server that takes no token ids
  uint64_t seed = 0;

  std::string extra_body;             // a JSON object, merged into each request; a null removes a field
  std::chrono::seconds timeout{600};  // of one request
  bool progress = true;               // on stderr
  const std::atomic<bool>* cancel = nullptr;  // once true, the run ends and reports what has finished
};

// In seconds.
struct Distribution {
  double mean = 0;
  double p50 = 0;
  double p99 = 0;
  double max = 0;
};

// Tokens and times are those of completed requests.
struct Report {
  int completed = 0;
  int failed = 0;
  int cut_short = 0;                  // completed, but with fewer tokens than asked for
  std::map<std::string, int> errors;  // message → count
  int models_used = 0;
  double seconds = 0;
  int64_t input_tokens = 0;
  int64_t output_tokens = 0;
  Distribution time_to_first_token;  // with a rate, from the planned arrival, so that queueing counts
  Distribution time_per_token;       // each request's mean, after its first token
  Distribution gap_between_chunks;   // over all requests
  Distribution latency;

  double requests_per_second() const { return seconds > 0 ? completed / seconds : 0; }
  double output_tokens_per_second() const {
    return seconds > 0 ? static_cast<double>(output_tokens) / seconds : 0;
  }
};

// Blocks, on this thread alone. Throws Error for bad options, or if the models can't be listed.
Report run(const Options& options);

std::string to_table(const Report& report);
std::string to_json(const Report& report);

// Reads "128" or "8-512".
Range parse_range(const std::string& text);

}  // namespace troupe::load
