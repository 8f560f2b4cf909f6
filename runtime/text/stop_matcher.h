#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace troupe {

// Cuts a stream of text at the first stop string, holding back whatever may yet turn out to begin one.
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
    std::vector<size_t> fallback;
    size_t progress = 0;

    size_t advance(size_t from, char byte) const;
  };

  std::vector<Stop> stops_;
  bool include_stop_;
  std::string held_;
  std::optional<std::string> matched_;
};

}  // namespace troupe
