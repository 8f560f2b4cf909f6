#include "runtime/text/tokenizer/vocabulary.h"

#include "runtime/common/error.h"
#include "runtime/text/unicode/unicode.h"

namespace troupe::tokenizer {

void check_token(std::string_view name, int64_t id) {
  if (id < 0 || id > kMaxTokenId) refuse("the token id {} is outside 0 to {}", id, kMaxTokenId);
  if (name.size() > kMaxTokenBytes) refuse("token {} is longer than {} bytes", id, kMaxTokenBytes);
}

void Vocabulary::add(std::string_view name, int64_t id) {
  check_token(name, id);
  if (id >= std::ssize(names_)) names_.resize(id + 1);
  if (name.empty() || !names_[id].empty()) ids_tell_names_ = false;
  names_[id] = name;
  ids_.emplace(name, id);
  for (size_t i = 1; i < name.size(); ++i) {
    byte_pairs_[static_cast<uint8_t>(name[i - 1]) << 8 | static_cast<uint8_t>(name[i])] = true;
  }
  const auto length = static_cast<uint16_t>(unicode::length(name));
  for (const uint8_t byte : name) longest_with_[byte] = std::max(longest_with_[byte], length);
  name_bytes_ += name.size();
}

std::optional<int32_t> Vocabulary::find(std::string_view name) const {
  if (name.size() > kMaxTokenBytes) return std::nullopt;
  const auto found = ids_.find(name);
  if (found == ids_.end()) return std::nullopt;
  return found->second;
}

}  // namespace troupe::tokenizer
