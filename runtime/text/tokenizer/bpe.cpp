#include "runtime/text/tokenizer/bpe.h"

#include <algorithm>
#include <queue>

#include "runtime/common/error.h"
#include "runtime/text/unicode/unicode.h"

namespace troupe::tokenizer {
namespace {

uint64_t pair_key(int32_t left, int32_t right) { return static_cast<uint64_t>(left) << 32 | right; }

bool append_byte_tokens(const Vocabulary& vocabulary, std::string_view character,
                        std::vector<int32_t>& tokens) {
  const size_t before = tokens.size();
  for (const uint8_t byte : character) {
    if (const auto id = vocabulary.find(fmt::format("<0x{:02X}>", byte))) tokens.push_back(*id);
  }
  const bool complete = tokens.size() == before + character.size();
  if (!complete) tokens.resize(before);
  return complete;
}

}  // namespace

void check_token(std::string_view name, int64_t id) {
  if (id < 0 || id > kMaxTokenId) refuse("the token id {} is outside 0 to {}", id, kMaxTokenId);
  if (name.size() > kMaxTokenBytes) refuse("token {} is longer than {} bytes", id, kMaxTokenBytes);
}

void Vocabulary::add(std::string_view name, int64_t id) {
  check_token(name, id);
  if (id >= std::ssize(names_)) names_.resize(id + 1);
  names_[id] = name;
  ids_.emplace(name, id);
}

std::optional<int32_t> Vocabulary::find(std::string_view name) const {
  const auto found = ids_.find(name);
  if (found == ids_.end()) return std::nullopt;
  return found->second;
}

void Bpe::add_merge(int32_t left, int32_t right, int32_t merged, int32_t rank) {
  merges_[pair_key(left, right)] = {rank, merged};
}

std::vector<int32_t> Bpe::spell(const Vocabulary& vocabulary, std::string_view word) const {
  std::vector<int32_t> tokens;
  tokens.reserve(word.size());
  bool after_unknown = false;
  for (size_t begin = 0, end = 0; begin < word.size(); begin = end) {
    unicode::next(word, end);
    const std::string_view character = word.substr(begin, end - begin);
    const auto id = vocabulary.find(character);
    if (id) tokens.push_back(*id);
    const bool known = id || (byte_fallback && append_byte_tokens(vocabulary, character, tokens));
    if (!known && unknown && !(fuse_unknown && after_unknown)) tokens.push_back(*unknown);
    after_unknown = !known;
  }
  return tokens;
}

void Bpe::encode(const Vocabulary& vocabulary, std::string_view word, std::vector<int32_t>& tokens) const {
  if (const auto id = whole_words_first ? vocabulary.find(word) : std::nullopt) return tokens.push_back(*id);

  // The symbols form a linked list, in which a merge absorbs the right one of a pair.
  constexpr int32_t kAbsorbed = -1;
  std::vector<int32_t> symbols = spell(vocabulary, word);
  const auto count = static_cast<int32_t>(symbols.size());
  struct Link {
    int32_t previous;
    int32_t next;
  };
  std::vector<Link> links(count);
  for (int32_t i = 0; i < count; ++i) links[i] = {i - 1, i + 1};

  const auto merge_at = [&](int32_t left) -> const Merge* {
    if (left < 0 || symbols[left] == kAbsorbed || links[left].next == count) return nullptr;
    const auto found = merges_.find(pair_key(symbols[left], symbols[links[left].next]));
    return found == merges_.end() ? nullptr : &found->second;
  };
  using Candidate = std::pair<int32_t, int32_t>;  // rank, position
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto propose = [&](int32_t left) {
    if (const Merge* merge = merge_at(left)) candidates.emplace(merge->rank, left);
  };

  for (int32_t i = 0; i < count; ++i) propose(i);
  while (!candidates.empty()) {
    const auto [rank, left] = candidates.top();
    candidates.pop();
    const Merge* merge = merge_at(left);
    if (!merge || merge->rank != rank) continue;  // one of the pair has changed since
    const int32_t right = links[left].next;
    symbols[left] = merge->merged;
    symbols[right] = kAbsorbed;
    links[left].next = links[right].next;
    if (links[left].next < count) links[links[left].next].previous = left;
    propose(links[left].previous);
    propose(left);
  }
  std::ranges::remove_copy(symbols, std::back_inserter(tokens), kAbsorbed);
}

}  // namespace troupe::tokenizer
