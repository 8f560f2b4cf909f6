#include "runtime/engine/token_history.h"

#include <algorithm>

namespace troupe {

TokenHistory::TokenHistory(const EngineRequest& request)
    : penalised_(request.sampling.repetition_penalty != 1 || request.sampling.frequency_penalty != 0 ||
                 request.sampling.presence_penalty != 0) {
  for (const LogitBias& bias : request.logit_bias) entry(bias.token).bias = bias.bias;
  if (request.sampling.repetition_penalty != 1) {
    for (int i = 0; i < request.prompt_length; ++i) entry(request.tokens[i]).seen = 1;
  }
  for (size_t i = request.prompt_length; i < request.tokens.size(); ++i) add_generated(request.tokens[i]);
}

void TokenHistory::add_generated(TokenId token) {
  if (!penalised_) return;
  kernels::TokenAdjustment& adjustment = entry(token);
  adjustment.seen = 1;
  ++adjustment.generated;
}

void TokenHistory::append_adjustments(std::span<const TokenId> drafted,
                                      std::vector<kernels::TokenAdjustment>& all) const {
  const auto first = std::ssize(all);
  all.insert(all.end(), adjustments_.begin(), adjustments_.end());
  if (!penalised_) return;
  for (const TokenId token : drafted) {
    const auto known = places_.find(token);
    auto place = all.begin() + first +
                 static_cast<ptrdiff_t>(known == places_.end() ? adjustments_.size() : known->second);
    place = std::ranges::find(place, all.end(), token, &kernels::TokenAdjustment::token);
    kernels::TokenAdjustment& adjustment =
        place == all.end() ? all.emplace_back(kernels::TokenAdjustment{token}) : *place;
    adjustment.seen = 1;
    ++adjustment.generated;
  }
}

kernels::TokenAdjustment& TokenHistory::entry(TokenId token) {
  const auto [place, added] = places_.try_emplace(token, adjustments_.size());
  if (added) adjustments_.push_back({.token = token});
  return adjustments_[place->second];
}

}  // namespace troupe
