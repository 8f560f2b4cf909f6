#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace troupe {

// Cuts a stream of text at the first stop string, holding back whatever may yet turn out to begin one.
// A copy shares its tables, and goes on by itself.
class StopMatcher {
 public:
  // Refuses an empty stop string. With `include_stop`, the text ends after the stop string, not before it.
  explicit StopMatcher(const std::vector<std::string>& stops, bool include_stop = false);

  // Returns the text that is now safe to deliver. After a match, nothing more comes out.
  std::string push(std::string_view text);
  // Releases the held text, when the stream ends without a match.
  std::string finish();
  // The stop string that ended the text, if one has.
  const std::optional<std::string>& matched() const { return matched_; }

 private:
  // Knuth-Morris-Pratt, so that the cost of a byte doesn't grow with the stop string's length.
  struct Stop {
    std::string text;
    std::vector<uint32_t> fallback;

    uint32_t advance(uint32_t from, char byte) const;
  };

  std::shared_ptr<const std::vector<Stop>> stops_;
  std::vector<uint32_t> progress_;  // in each of them
  bool include_stop_;
  std::string held_;
  std::optional<std::string> matched_;
};

}  // namespace troupe
