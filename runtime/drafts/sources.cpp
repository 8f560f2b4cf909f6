#include "runtime/drafts/sources.h"

#include <algorithm>

namespace troupe {
namespace {

using kernels::TokenId;
using Tokens = std::span<const TokenId>;

// A match of this length shows that the answer is following the text there.
constexpr int kFollowingMatch = 4;
// A match within kNearby tokens after that place counts as longer, since the answer has probably just skipped
// an edited passage.
constexpr int kNearby = 64;
constexpr int kWorthOfNearby = 2;
// A prediction that has been right from its start counts as a match of so many more tokens.
constexpr int kWorthOfPredictedStart = 8;

// Keeps a place in a text that the answer follows, with gaps and additions.
class Reader {
 public:
  explicit Reader(std::optional<int> place = std::nullopt) : place_(place) {}

  Proposal continuation(const MatchIndex& index, Tokens context, int most) {
    MatchIndex::Match best;
    for (int next = place_.value_or(0); place_ && next < *place_ + kNearby; ++next) {
      if (const int length = index.length_at(next, context); length > best.length) best = {next, length};
    }
    int worth = best.length > 0 ? best.length + kWorthOfNearby : 0;
    if (const MatchIndex::Match elsewhere = index.find(context); elsewhere.length > worth) {
      best = elsewhere;
      worth = best.length;
    }
    if (best.length == 0) return {};
    if (best.length >= kFollowingMatch) place_ = best.next;
    const Tokens rest = Tokens(index.text()).subspan(best.next);
    const auto end = rest.begin() + std::min<ptrdiff_t>(most, std::ssize(rest));
    return {{rest.begin(), std::find(rest.begin(), end, MatchIndex::kBreak)}, worth};
  }

 private:
  std::optional<int> place_;
};

class PredictionSource final : public DraftSource {
 public:
  PredictionSource(Tokens prediction, int prompt_length) : prompt_length_(prompt_length) {
    index_.append(prediction);
  }

  Proposal propose(Tokens tokens, int most) override {
    const Tokens answer = tokens.subspan(prompt_length_);
    Proposal proposal = reader_.continuation(index_, answer, most);
    if (index_.length_at(static_cast<int>(answer.size()), answer) == std::ssize(answer))
      proposal.matched += kWorthOfPredictedStart;
    return proposal;
  }

 private:
  int prompt_length_;
  MatchIndex index_;
  Reader reader_{0};
};

class OwnTextSource final : public DraftSource {
 public:
  Proposal propose(Tokens tokens, int most) override {
    index_.append(tokens.subspan(index_.text().size()));
    return reader_.continuation(index_, tokens, most);
  }

 private:
  MatchIndex index_;
  Reader reader_;
};

class EarlierAnswersSource final : public DraftSource {
 public:
  EarlierAnswersSource(std::shared_ptr<const MatchIndex> answers, int prompt_length)
      : answers_(std::move(answers)), prompt_length_(prompt_length) {}

  Proposal propose(Tokens tokens, int most) override {
    return reader_.continuation(*answers_, tokens.subspan(prompt_length_), most);
  }

 private:
  std::shared_ptr<const MatchIndex> answers_;
  int prompt_length_;
  Reader reader_;
};

class GrammarSource final : public DraftSource {
 public:
  explicit GrammarSource(Guide& guide) : guide_(guide) {}

  Proposal propose(Tokens, int most) override {
    Proposal proposal{guide_.draft()};
    proposal.tokens.resize(std::min<size_t>(proposal.tokens.size(), most));
    return proposal;
  }

 private:
  Guide& guide_;
};

}  // namespace

std::unique_ptr<DraftSource> prediction_source(Tokens prediction, int prompt_length) {
  return std::make_unique<PredictionSource>(prediction, prompt_length);
}

std::unique_ptr<DraftSource> own_text_source() { return std::make_unique<OwnTextSource>(); }

std::unique_ptr<DraftSource> earlier_answers_source(std::shared_ptr<const MatchIndex> answers,
                                                    int prompt_length) {
  return std::make_unique<EarlierAnswersSource>(std::move(answers), prompt_length);
}

std::unique_ptr<DraftSource> grammar_source(Guide& guide) { return std::make_unique<GrammarSource>(guide); }

}  // namespace troupe
