#include "runtime/engine/speculator.h"

namespace troupe {
namespace {

constexpr size_t kRememberedBytes = 32 << 20;
// A longer draft would add little, and each of its tokens may need a mask.
constexpr int kLongestDraft = 31;
// Each of a draft's rows has a copy of its request's biases and penalties.
constexpr int kMostCopiedAdjustments = 1 << 15;

// Whether the work ends with the sequence's last token, and so chooses the next.
bool chooses(const Work& work) { return work.first_position + work.tokens == work.sequence->length(); }

}  // namespace

Speculator::Speculator(StepCosts costs, kernels::StepLimits limits, int vocab, int long_rope_after,
                       bool prefix_cache)
    : enabled_(costs.rows_per_read > 0),
      lengths_(costs),
      limits_(limits),
      vocab_(vocab),
      long_rope_after_(long_rope_after),
      prefix_cache_(prefix_cache),
      memory_(kRememberedBytes) {}

int Speculator::most_for(const Sequence& sequence) const {
  const int known = sequence.known();
  int most = std::min({kLongestDraft, lengths_.spare_rows(next_load_.rows), sequence.end - 1 - known,
                       kMostCopiedAdjustments / (sequence.history.size() + 1)});
  if (long_rope_after_ > 0 && !sequence.long_rope) most = std::min(most, long_rope_after_ - known);
  // A recurrent state's snapshot needs a step that ends with a page.
  if (sequence.layout.state_pages > 0 && prefix_cache_)
    most = std::min(most, kernels::kPageTokens - 1 - known % kernels::kPageTokens);
  return std::max(most, 0);
}

// Cuts the draft at a stop token, or at an id outside the vocabulary, which a client's prediction may hold.
void Speculator::drop_unfit_tokens(const Sequence& sequence, Draft& draft) const {
  const AdapterEntry* adapter = sequence.adapter_at(sequence.known() - 1);
  const int vocab = adapter != nullptr ? adapter->directory.vocab : vocab_;
  const auto unfit = std::ranges::find_if(draft.tokens, [&](TokenId token) {
    return token < 0 || token >= vocab || std::ranges::count(sequence.request.stop_tokens, token) > 0;
  });
  draft.keep_first(static_cast<int>(unfit - draft.tokens.begin()));
}

Lookahead Speculator::guess(Sequence& sequence) {
  if (!enabled_) return {};
  const int most = most_for(sequence);
  if (most > 0 && !sequence.drafter) sequence.drafter = std::make_unique<Drafter>(sequence.request, memory_);
  Draft& draft = sequence.draft = sequence.drafter ? sequence.drafter->propose(most) : Draft{};
  drop_unfit_tokens(sequence, draft);
  draft.keep_first(lengths_.worthwhile({draft.chances, sequence.known()}, next_load_));
  if (!sequence.request.guide) return {};

  Lookahead ahead{draft.tokens};
  if (most > 0) {
    const DraftOffer forced{sequence.drafter->chances_of_grammar(most), sequence.known()};
    ahead.most = std::min(most, draft.size() + lengths_.worthwhile(forced, next_load_));
  }
  // The next step is launched already, and can't take this draft. One token is enough to show whether the
  // step after it should wait for one.
  if (sequence.pending_row) ahead.most = std::min(ahead.most, 1);
  // It also waits for its guide if it has several tokens to compute. If the mask came late, a recurrent state
  // could not be taken back over all of them.
  sequence.looks_ahead = ahead.most > 0 || sequence.uncomputed() > 1;
  return ahead;
}

void Speculator::await_draft(Sequence& sequence, std::chrono::steady_clock::time_point deadline, bool alone) {
  if (!sequence.looks_ahead || sequence.pending_row || sequence.request.guide->wait(deadline)) return;
  if (alone || sequence.uncomputed() > 1) {
    sequence.mask_is_late = true;
  } else {
    sequence.looks_ahead = false;  // it goes without a draft, and its guide works on during the step
  }
}

bool Speculator::needs_its_token(const Sequence& sequence) {
  if (sequence.verifying) return true;
  Guide* guide = sequence.request.guide.get();
  if (guide == nullptr) return sequence.draft.size() > 0;
  return sequence.looks_ahead && guide->wait({}) && !guide->draft().empty();
}

void Speculator::add_drafts(std::vector<Work>& work, const kernels::StepLimits& budget, bool may_draft,
                            Batch& batch) {
  if (!enabled_) return;
  std::vector<DraftOffer> offers(work.size());
  next_load_ = {.requests = static_cast<int>(work.size()), .rows = 0};
  for (size_t i = 0; i < work.size(); ++i) {
    Sequence& sequence = *work[i].sequence;
    next_load_.shared |= sequence.share.tenant != work.front().sequence->share.tenant;
    next_load_.rows += chooses(work[i]) ? 1 : work[i].tokens;
    if (!chooses(work[i])) continue;
    offers[i].context = sequence.known();
    Draft draft = std::exchange(sequence.draft, {});
    const bool looked_ahead = std::exchange(sequence.looks_ahead, false);
    if (!may_draft || !sequence.drafter || (sequence.request.guide && !looked_ahead)) continue;
    if (sequence.request.guide) {
      draft = sequence.drafter->follow_grammar(std::move(draft), most_for(sequence));
      drop_unfit_tokens(sequence, draft);
    }
    offers[i].chances = draft.chances;
    work[i].draft = std::move(draft);
  }

  // A GPU gives each verified row a slice of its own, and has room for as many slices as samples.
  const int busy_rows = limits_.tokens - budget.tokens;
  const int room = std::min({budget.tokens, budget.samples, limits_.samples - busy_rows});
  const std::vector<int> lengths =
      lengths_.choose(offers, {next_load_.requests, busy_rows, next_load_.shared}, room);
  for (size_t i = 0; i < work.size(); ++i) {
    Sequence& sequence = *work[i].sequence;
    work[i].draft.keep_first(lengths[i] == 0 ? 0 : batch.grow_by(sequence, lengths[i]));
  }
}

void Speculator::remember(const Sequence& sequence) {
  if (enabled_) memory_.remember(sequence.request);
}

}  // namespace troupe
