#include "runtime/text/tokenizer/added_tokens.h"

#include "runtime/common/error.h"
#include "runtime/text/unicode/unicode.h"

namespace troupe::tokenizer {
namespace {

uint64_t edge_key(uint32_t node, uint8_t byte) { return uint64_t{node} << 8 | byte; }

bool touches_word(std::string_view text, size_t begin, size_t end) {
  return (begin > 0 && unicode::is_word(unicode::previous(text, begin))) ||
         (end < text.size() && unicode::is_word(unicode::next(text, end)));
}

}  // namespace

void check_added_token_count(size_t count) {
  if (count > kMaxAddedTokens) refuse("there are over {} added tokens", kMaxAddedTokens);
}

size_t memory_bytes_of(const std::vector<AddedToken>& tokens) {
  size_t bytes = tokens.capacity() * sizeof(AddedToken);
  for (const AddedToken& token : tokens) bytes += token.content.size();
  return bytes;
}

void AddedTokenMatcher::add(const AddedToken& token) {
  if (token.content.empty()) return;
  first_bytes_[static_cast<uint8_t>(token.content[0])] = true;
  uint32_t node = 0;
  for (const char byte : token.content)
    node = edges_.emplace(edge_key(node, byte), edges_.size() + 1).first->second;
  if (edges_.size() > kMaxAddedTokenBytes) refuse("the added tokens exceed {} bytes", kMaxAddedTokenBytes);
  ends_[node] = token;
  check_added_token_count(ends_.size());
}

const AddedToken* AddedTokenMatcher::longest_at_start(std::string_view text, Allowance& allowance) const {
  const AddedToken* longest = nullptr;
  uint32_t node = 0;
  for (const char byte : text) {
    const auto edge = edges_.find(edge_key(node, byte));
    if (edge == edges_.end()) break;
    allowance.spend(1);
    node = edge->second;
    if (const auto end = ends_.find(node); end != ends_.end()) longest = &end->second;
  }
  return longest;
}

void AddedTokenMatcher::split(Piece piece, Allowance& allowance, std::vector<int32_t>& tokens,
                              const PieceSink& sink) const {
  const std::string_view text = piece.text;
  size_t done = 0;
  const auto hand_over = [&](std::string_view plain) {
    if (!plain.empty()) sink({plain, piece.starts_input && done == 0});
  };
  for (size_t at = 0; at < text.size() && !ends_.empty();) {
    const bool may_start = first_bytes_[static_cast<uint8_t>(text[at])];
    const AddedToken* token = may_start ? longest_at_start(text.substr(at), allowance) : nullptr;
    const size_t begin = at;
    at += token ? token->content.size() : 1;
    if (!token || (token->single_word && touches_word(text, begin, at))) continue;

    const std::string_view before = text.substr(done, begin > done ? begin - done : 0);
    hand_over(token->lstrip ? unicode::trim_end(before, unicode::is_space) : before);
    tokens.push_back(static_cast<int32_t>(token->id));
    allowance.check_tokens(tokens.size());
    done = token->rstrip ? text.size() - unicode::trim_start(text.substr(at), unicode::is_space).size() : at;
    allowance.spend(done - at);
  }
  hand_over(text.substr(done));
}

}  // namespace troupe::tokenizer
