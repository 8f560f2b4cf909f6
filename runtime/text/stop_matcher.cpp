#include "runtime/text/stop_matcher.h"

#include <algorithm>
#include <utility>

#include "runtime/common/error.h"

namespace troupe {

size_t StopMatcher::Stop::advance(size_t from, char byte) const {
  while (from > 0 && text[from] != byte) from = fallback[from - 1];
  return text[from] == byte ? from + 1 : 0;
}

StopMatcher::StopMatcher(const std::vector<std::string>& stops, bool include_stop)
    : include_stop_(include_stop) {
  for (const std::string& text : stops) {
    if (text.empty()) throw Error(ErrorKind::invalid, "a stop string can't be empty", "stop");
    Stop stop{text, std::vector<size_t>(text.size())};
    for (size_t i = 1; i < text.size(); ++i) stop.fallback[i] = stop.advance(stop.fallback[i - 1], text[i]);
    stops_.push_back(std::move(stop));
  }
}

std::string StopMatcher::push(std::string_view text) {
  if (matched_) return {};
  for (char byte : text) {
    held_ += byte;
    for (Stop& stop : stops_) {
      stop.progress = stop.advance(stop.progress, byte);
      const bool complete = stop.progress == stop.text.size();
      if (complete && (!matched_ || stop.text.size() > matched_->size())) matched_ = stop.text;
    }
    if (matched_) {
      if (!include_stop_) held_.resize(held_.size() - matched_->size());
      return finish();
    }
  }
  if (include_stop_) return std::exchange(held_, {});

  size_t doubtful = 0;
  for (const Stop& stop : stops_) doubtful = std::max(doubtful, stop.progress);
  std::string safe = held_.substr(0, held_.size() - doubtful);
  held_.erase(0, safe.size());
  return safe;
}

std::string StopMatcher::finish() {
  for (Stop& stop : stops_) stop.progress = 0;
  return std::exchange(held_, {});
}

}  // namespace troupe
