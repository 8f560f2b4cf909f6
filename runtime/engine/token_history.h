#pragma once

#include <unordered_map>
#include <vector>

#include "runtime/request/request.h"

namespace troupe {

// What a request's logit_bias and penalties do to each token, kept up as it generates.
class TokenHistory {
 public:
  explicit TokenHistory(const EngineRequest& request);

  bool penalised() const { return penalised_; }
  int size() const { return static_cast<int>(adjustments_.size()); }
  void add_generated(TokenId token);
  // As if `drafted` had been generated too.
  void append_adjustments(std::span<const TokenId> drafted, std::vector<kernels::TokenAdjustment>& all) const;

 private:
  kernels::TokenAdjustment& entry(TokenId token);

  bool penalised_;
  std::vector<kernels::TokenAdjustment> adjustments_;
  std::unordered_map<TokenId, size_t> places_;
};

}  // namespace troupe
