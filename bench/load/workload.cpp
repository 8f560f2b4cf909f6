#include "bench/load/workload.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <random>

#include "runtime/common/error.h"
#include "runtime/common/json.h"

namespace troupe::load {
namespace {

constexpr int kMaxRequests = 10'000'000;
constexpr int kMaxLength = 1 << 21;
constexpr const char* kWords[] = {"the", "of", "and", "to", "in", "is", "it", "for",
                                  "on",  "as", "at",  "by", "or", "we", "be", "an"};

// The standard library's distributions differ between its implementations. Its generator doesn't.
class Draws {
 public:
  explicit Draws(uint64_t seed) : generator_(seed) {}
  uint64_t bits() { return generator_(); }
  double fraction() { return static_cast<double>(bits() >> 11) * 0x1p-53; }
  int within(Range range) { return range.low + static_cast<int>(bits() % (range.high - range.low + 1)); }

 private:
  std::mt19937_64 generator_;
};

void check_range(Range range, int lowest, std::string_view what) {
  if (range.low < lowest || range.low > range.high || range.high > kMaxLength) {
    refuse("{} must be a range within {}-{}", what, lowest, kMaxLength);
  }
}

Json parse_extra_body(const std::string& text) {
  Json extra = text.empty() ? Json::object() : parse_json(text, "the extra body");
  if (!extra.is_object()) refuse("the extra body must be a JSON object");
  return extra;
}

void check_options(const Options& options) {
  if (options.models.empty()) refuse("there is no model to ask");
  if (options.requests < 1 || options.requests > kMaxRequests)
    refuse("requests must be from 1 to {}", kMaxRequests);
  if (!(options.rate >= 0)) refuse("the rate can't be negative");
  if (!(options.zipf >= 0)) refuse("the Zipf exponent can't be negative");
  if (options.concurrency < 0) refuse("the concurrency can't be negative");
  check_range(options.input_tokens, 1, "the input length");
  check_range(options.output_tokens, 1, "the output length");
  check_range(options.token_ids, 0, "the token ids");
}

}  // namespace

std::vector<PlannedRequest> plan_requests(const Options& options) {
  check_options(options);
  std::vector<double> cumulative;
  double total = 0;
  for (size_t k = 1; k <= options.models.size(); ++k)
    cumulative.push_back(total += std::pow(k, -options.zipf));

  // Every request makes the same draws, so that runs which differ in rate or models have the same lengths.
  Draws draws(options.seed);
  std::vector<PlannedRequest> requests;
  double arrival = 0;
  for (int i = 0; i < options.requests; ++i) {
    const size_t drawn = std::ranges::lower_bound(cumulative, draws.fraction() * total) - cumulative.begin();
    requests.push_back({.arrival = arrival,
                        .model = options.round_robin ? i % options.models.size() : drawn,
                        .input_tokens = draws.within(options.input_tokens),
                        .output_tokens = draws.within(options.output_tokens),
                        .prompt_seed = draws.bits()});
    const double wait = -std::log1p(-draws.fraction());
    if (options.rate > 0) arrival += wait / options.rate;
  }
  return requests;
}

std::string request_body(const Options& options, const PlannedRequest& request) {
  Draws draws(request.prompt_seed);
  std::vector<int> ids;
  std::string text;
  for (int i = 0; i < request.input_tokens; ++i) {
    if (options.text_prompts) {
      text.append(i == 0 ? "" : " ").append(kWords[draws.bits() % std::size(kWords)]);
    } else {
      ids.push_back(draws.within(options.token_ids));
    }
  }
  Json body = {{"model", options.models[request.model]},
               {"prompt", options.text_prompts ? Json(text) : Json(ids)},
               {"max_tokens", request.output_tokens},
               {"temperature", 0},
               {"ignore_eos", true},
               {"stream", true},
               {"stream_options", {{"include_usage", true}}}};
  body.merge_patch(parse_extra_body(options.extra_body));
  return body.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Range parse_range(const std::string& text) {
  Range range;
  const char* end = text.data() + text.size();
  auto result = std::from_chars(text.data(), end, range.low);
  range.high = range.low;
  if (result.ec == std::errc() && *result.ptr == '-')
    result = std::from_chars(result.ptr + 1, end, range.high);
  if (result.ec != std::errc() || result.ptr != end || range.low > range.high) {
    refuse("'{}' is neither a number nor a range such as 8-512", text);
  }
  return range;
}

}  // namespace troupe::load
