#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace troupe {

// Matches one config's regular expressions, within limits on the time and memory that they take together.
class PatternMatcher {
 public:
  // `where` begins each refusal.
  explicit PatternMatcher(std::string where);
  ~PatternMatcher();

  // Whether all of `path` matches `pattern`, once that is put between `before` and `after`.
  // Refuses, naming `field`, a pattern that is malformed or that passes a limit.
  bool matches(std::string_view field, std::string_view pattern, std::string_view path,
               std::string_view before = {}, std::string_view after = {});

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace troupe
