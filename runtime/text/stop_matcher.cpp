#include "runtime/text/stop_matcher.h"

#include <algorithm>
#include <utility>

#include "runtime/common/error.h"

namespace troupe {

uint32_t StopMatcher::Stop::advance(uint32_t from, char byte) const {
  while (from > 0 && text[from] != byte) from = fallback[from - 1];
  return text[from] == byte ? from + 1 : 0;
}

StopMatcher::StopMatcher(const std::vector<std::string>& stops, bool include_stop)
    : progress_(stops.size()), include_stop_(include_stop) {
  std::vector<Stop> tables;
  for (const std::string& text : stops) {
    if (text.empty()) throw Error(ErrorKind::invalid, "a stop string can't be empty", "stop");
    Stop stop{text, std::vector<uint32_t>(text.size())};
    for (size_t i = 1; i < text.size(); ++i) stop.fallback[i] = stop.advance(stop.fallback[i - 1], text[i]);
    tables.push_back(std::move(stop));
  }
  stops_ = std::make_shared<const std::vector<Stop>>(std::move(tables));
}

std::string StopMatcher::push(std::string_view text) {
  if (matched_) return {};
  for (char byte : text) {
    held_ += byte;
    for (size_t i = 0; i < progress_.size(); ++i) {
      const Stop& stop = (*stops_)[i];
      progress_[i] = stop.advance(progress_[i], byte);
      const bool complete = progress_[i] == stop.text.size();
      if (complete && (!matched_ || stop.text.size() > matched_->size())) matched_ = stop.text;
    }
    if (matched_) {
      if (!include_stop_) held_.resize(held_.size() - matched_->size());
      return finish();
    }
  }
  if (include_stop_) return std::exchange(held_, {});

  const size_t doubtful = progress_.empty() ? 0 : std::ranges::max(progress_);
  std::string safe = held_.substr(0, held_.size() - doubtful);
  held_.erase(0, safe.size());
  return safe;
}

std::string StopMatcher::finish() {
  std::ranges::fill(progress_, 0);
  return std::exchange(held_, {});
}

}  // namespace troupe
