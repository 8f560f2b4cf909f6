#include "runtime/drafts/match_index.h"

#include <algorithm>
#include <bit>

#include "kernels/random.h"

namespace troupe {
namespace {

using kernels::TokenId;

constexpr int kCandidates = 32;  // of each chain
constexpr int kLongestMatch = 64;

}  // namespace

size_t MatchIndex::Chains::slot(std::span<const TokenId> before) const {
  uint64_t hash = 0;
  for (const TokenId token : before.last(width)) hash = kernels::mix_bits(hash + token + 1);
  return hash & (latest.size() - 1);
}

void MatchIndex::append(std::span<const TokenId> tokens) {
  size_t linked = text_.size();
  text_.insert(text_.end(), tokens.begin(), tokens.end());
  const bool outgrown = text_.size() > chains_[0].latest.size();
  for (Chains& chains : chains_) {
    if (outgrown) chains.latest.assign(std::bit_ceil(text_.size()), 0);
    chains.earlier.resize(text_.size());
  }
  for (linked = outgrown ? 0 : linked; linked < text_.size(); ++linked) link(static_cast<int>(linked));
}

void MatchIndex::link(int next) {
  for (Chains& chains : chains_) {
    if (next < chains.width || text_[next] == kBreak) continue;
    int& latest = chains.latest[chains.slot(std::span(text_).first(next))];
    chains.earlier[next] = latest;
    latest = next;
  }
}

size_t MatchIndex::bytes() const {
  size_t words = text_.capacity();
  for (const Chains& chains : chains_) words += chains.latest.capacity() + chains.earlier.capacity();
  return words * sizeof(int);
}

int MatchIndex::length_at(int next, std::span<const TokenId> context) const {
  if (next >= std::ssize(text_)) return 0;
  const int most = std::min({next, static_cast<int>(context.size()), kLongestMatch});
  int length = 0;
  while (length < most && text_[next - 1 - length] == context[context.size() - 1 - length]) ++length;
  return length;
}

MatchIndex::Match MatchIndex::find(std::span<const TokenId> context) const {
  Match best;
  for (const Chains& chains : chains_) {
    if (text_.empty() || std::ssize(context) < chains.width || best.length >= chains.width) continue;
    int next = chains.latest[chains.slot(context)];
    for (int tried = 0; next != 0 && tried < kCandidates; ++tried, next = chains.earlier[next]) {
      if (const int length = length_at(next, context); length > best.length) best = {next, length};
    }
  }
  return best;
}

}  // namespace troupe
