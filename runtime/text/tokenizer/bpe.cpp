#include "runtime/text/tokenizer/bpe.h"

#include <queue>

#include "runtime/common/error.h"
#include "runtime/text/unicode/unicode.h"

namespace troupe::tokenizer {
namespace {

constexpr size_t kShortestPart = 32;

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

// Without a pre-tokenizer, the whole text is one word. Cutting it where no token can reach across changes
// nothing, and lets a text that is too long be refused after its first parts.
size_t first_cut(const Vocabulary& vocabulary, std::string_view word, Allowance& allowance) {
  for (size_t cut = kShortestPart; cut < word.size(); ++cut) {
    if (unicode::is_continuation(word[cut]) || vocabulary.joins(word[cut - 1], word[cut])) continue;
    allowance.spend(1);
    size_t begin = cut;
    size_t end = cut;
    unicode::previous(word, begin);
    unicode::next(word, end);
    if (vocabulary.find(word.substr(begin, cut - begin)) && vocabulary.find(word.substr(cut, end - cut)))
      return cut;
  }
  return word.size();
}

}  // namespace

// A part of a word as a linked list of symbols, in which a merge absorbs the right one of a pair.
class Bpe::Part {
 public:
  Part(const Bpe& bpe, const Vocabulary& vocabulary, std::string_view text, Allowance& allowance)
      : bpe_(bpe), vocabulary_(vocabulary), text_(text), allowance_(allowance) {}

  void encode(std::vector<int32_t>& tokens) {
    spell(tokens.size());
    merge();
    for (int32_t at = 0; at != end_; at = symbols_[at].next) {
      if (symbols_[at].id == kMissing) {
        stand_in_for(spelling(at, at), tokens);
      } else {
        tokens.push_back(symbols_[at].id);
        after_unknown_ = false;
      }
    }
  }

 private:
  static constexpr int32_t kAbsorbed = -1;
  static constexpr int32_t kMissing = -2;  // a character that is no token, but may yet be part of one

  struct Symbol {
    int32_t id;
    uint32_t begin;  // in the text
    int32_t previous;
    int32_t next;
  };

  bool by_spelling() const { return !bpe_.ranks_.empty(); }

  std::string_view spelling(int32_t first, int32_t last) const {
    return text_.substr(symbols_[first].begin, symbols_[symbols_[last].next].begin - symbols_[first].begin);
  }

  void append(int32_t id, size_t begin) {
    const auto at = static_cast<int32_t>(symbols_.size());
    symbols_.push_back({id, static_cast<uint32_t>(begin), at - 1, at + 1});
  }

  void stand_in_for(std::string_view character, std::vector<int32_t>& tokens) {
    allowance_.spend(1);
    const bool unknown = !bpe_.byte_fallback || !append_byte_tokens(vocabulary_, character, tokens);
    if (unknown && bpe_.unknown && !(bpe_.fuse_unknown && after_unknown_)) tokens.push_back(*bpe_.unknown);
    after_unknown_ = unknown;
  }

  void spell(size_t earlier_tokens) {
    symbols_.reserve(std::min(text_.size(), kMaxTokenBytes) + 1);
    std::vector<int32_t> stand_ins;
    uint64_t shares = 0;
    for (size_t begin = 0, end = 0; begin < text_.size(); begin = end) {
      allowance_.spend(1);
      unicode::next(text_, end);
      const std::string_view character = text_.substr(begin, end - begin);
      if (const auto id = vocabulary_.find(character)) {
        append(*id, begin);
        shares += vocabulary_.least_share(character[0]);
        after_unknown_ = false;
      } else if (by_spelling()) {
        append(kMissing, begin);
        if (bpe_.unknown && !bpe_.fuse_unknown) shares += vocabulary_.least_share(character[0]);
      } else {
        stand_ins.clear();
        stand_in_for(character, stand_ins);
        for (const int32_t stand_in : stand_ins) {
          append(stand_in, begin);
          shares += vocabulary_.least_share(vocabulary_.names()[stand_in][0]);
        }
      }
      allowance_.check_tokens(earlier_tokens + shares / Vocabulary::kWholeToken);
      if (symbols_.size() > kMaxTextTokens)
        refuse("the text has a word of over {} characters", kMaxTextTokens);
    }
    end_ = static_cast<int32_t>(symbols_.size());
    append(kAbsorbed, text_.size());
  }

  std::optional<Merge> merge_at(int32_t left) const {
    if (left < 0 || symbols_[left].id == kAbsorbed || symbols_[left].next == end_) return std::nullopt;
    const int32_t right = symbols_[left].next;
    allowance_.spend(1);
    if (by_spelling()) {
      const auto id = vocabulary_.find(spelling(left, right));
      if (!id || bpe_.ranks_[*id] == kNeverMerged) return std::nullopt;
      return Merge{bpe_.ranks_[*id], *id};
    }
    const auto found = bpe_.merges_.find(pair_key(symbols_[left].id, symbols_[right].id));
    if (found == bpe_.merges_.end()) return std::nullopt;
    return found->second;
  }

  void merge() {
    using Candidate = std::pair<int32_t, int32_t>;  // rank, position
    std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
    const auto propose = [&](int32_t left) {
      if (const auto found = merge_at(left)) candidates.emplace(found->rank, left);
    };
    for (int32_t at = 0; at < end_; ++at) propose(at);
    while (!candidates.empty()) {
      const auto [rank, at] = candidates.top();
      candidates.pop();
      const auto found = merge_at(at);
      if (!found || found->rank != rank) continue;  // one of the pair has changed since
      Symbol& left = symbols_[at];
      Symbol& right = symbols_[left.next];
      left.id = found->merged;
      right.id = kAbsorbed;
      left.next = right.next;
      symbols_[left.next].previous = at;
      propose(left.previous);
      propose(at);
    }
  }

  const Bpe& bpe_;
  const Vocabulary& vocabulary_;
  std::string_view text_;
  Allowance& allowance_;
  std::vector<Symbol> symbols_;
  int32_t end_ = 0;  // the symbol that stands after the last
  bool after_unknown_ = false;
};

void Bpe::add_merge(int32_t left, int32_t right, int32_t merged, int32_t rank) {
  merges_[pair_key(left, right)] = {rank, merged};
}

void Bpe::encode(const Vocabulary& vocabulary, std::string_view word, Allowance& allowance,
                 std::vector<int32_t>& tokens) const {
  if (const auto id = whole_words_first ? vocabulary.find(word) : std::nullopt) return tokens.push_back(*id);
  while (!word.empty()) {
    const size_t cut = first_cut(vocabulary, word, allowance);
    Part(*this, vocabulary, word.substr(0, cut), allowance).encode(tokens);
    word.remove_prefix(cut);
  }
}

}  // namespace troupe::tokenizer
