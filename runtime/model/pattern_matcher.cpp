#include "runtime/model/pattern_matcher.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <unordered_map>

#include "runtime/common/error.h"
#include "runtime/common/printable.h"
#include "runtime/text/deadline/deadline.h"

namespace troupe {
namespace {

constexpr size_t kMaxPatternBytes = 8192;
constexpr size_t kMaxCompiledBytes = 16 << 20;
constexpr uint32_t kMaxBacktrackingKiB = 4096;
constexpr int64_t kMaxMatchSteps = 200'000'000;  // a pattern for each of 900 modules takes about half
constexpr std::chrono::seconds kMaxMatchTime{10};

using CompiledPattern = std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)>;

// Counts steps, so that a config is accepted or refused alike on every machine. The clock is for patterns
// built to make each step slow.
class MatchBudget {
 public:
  bool spend(int64_t steps) { return (steps_ += steps) <= kMaxMatchSteps && !deadline_.has_passed(steps); }

 private:
  int64_t steps_ = 0;
  CpuDeadline deadline_{kMaxMatchTime};
};

int spend_step(pcre2_callout_block*, void* budget) {
  return static_cast<MatchBudget*>(budget)->spend(1) ? 0 : PCRE2_ERROR_CALLOUT;
}

}  // namespace

struct PatternMatcher::State {
  [[noreturn]] void refuse_pattern(std::string_view field, std::string_view pattern,
                                   std::string_view cause) const {
    refuse("{}: {} has the regular expression {}, which can't be used: {}", where, field, printable(pattern),
           cause);
  }

  CompiledPattern compile(std::string_view field, std::string_view pattern, const std::string& regex) {
    if (pattern.size() > kMaxPatternBytes)
      refuse_pattern(field, pattern, fmt::format("it has more than {} bytes", kMaxPatternBytes));
    int error = 0;
    size_t offset = 0;
    CompiledPattern code(
        pcre2_compile(reinterpret_cast<PCRE2_SPTR>(regex.data()), regex.size(),
                      PCRE2_ANCHORED | PCRE2_ENDANCHORED | PCRE2_AUTO_CALLOUT, &error, &offset, nullptr),
        pcre2_code_free);
    if (!code) {
      PCRE2_UCHAR cause[128];
      pcre2_get_error_message(error, cause, sizeof cause);
      refuse_pattern(field, pattern, reinterpret_cast<const char*>(cause));
    }
    size_t bytes = 0;
    pcre2_pattern_info(code.get(), PCRE2_INFO_SIZE, &bytes);
    if ((compiled_bytes += bytes + regex.size()) > kMaxCompiledBytes) {
      refuse_pattern(field, pattern,
                     fmt::format("with those before it, it takes over {} MiB", kMaxCompiledBytes >> 20));
    }
    return code;
  }

  std::string where;
  MatchBudget budget;
  std::unordered_map<std::string, CompiledPattern> compiled;
  size_t compiled_bytes = 0;
  std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> context{
      pcre2_match_context_create(nullptr), pcre2_match_context_free};
  std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match{
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
};

PatternMatcher::PatternMatcher(std::string where) : state_(std::make_unique<State>()) {
  state_->where = std::move(where);
  pcre2_set_callout(state_->context.get(), spend_step, &state_->budget);
  pcre2_set_heap_limit(state_->context.get(), kMaxBacktrackingKiB);
}

PatternMatcher::~PatternMatcher() = default;

bool PatternMatcher::matches(std::string_view field, std::string_view pattern, std::string_view path,
                             std::string_view before, std::string_view after) {
  const std::string regex = fmt::format("{}{}{}", before, pattern, after);
  CompiledPattern& code = state_->compiled.try_emplace(regex, nullptr, pcre2_code_free).first->second;
  if (!code) code = state_->compile(field, pattern, regex);
  const int result = pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(path.data()), path.size(), 0, 0,
                                 state_->match.get(), state_->context.get());
  if (result < PCRE2_ERROR_NOMATCH || !state_->budget.spend(std::ssize(regex))) {
    refuse("{}: {} takes too long to match, at {}; simplify it", state_->where, field, printable(pattern));
  }
  return result >= 0;
}

}  // namespace troupe
