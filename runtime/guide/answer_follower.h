#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "runtime/guide/matcher.h"
#include "runtime/request/guide.h"

namespace troupe {

// A guide gives a row of words for each position: the draft's token there, whether the answer may end, and
// then the mask.
enum MaskRow { kDraftTokenAt, kMayEndAt, kMaskAt };

// One answer in its grammar's process.
class AnswerFollower {
 public:
  // `tokens` has each one's bytes, and must outlive it.
  AnswerFollower(std::unique_ptr<Matcher> matcher, const std::vector<std::string>& tokens)
      : matcher_(std::move(matcher)), tokens_(tokens) {}

  // Refuses a token that the grammar has no place for.
  void accept(kernels::TokenId token);
  // Appends the rows for the next token and for the one after each of the draft's. Returns the draft's
  // length.
  int look_ahead(const Lookahead& ahead, std::vector<kernels::MaskWord>& rows);

 private:
  std::optional<kernels::TokenId> likely_token(std::span<const kernels::MaskWord> mask,
                                               kernels::TokenId before) const;

  std::unique_ptr<Matcher> matcher_;
  const std::vector<std::string>& tokens_;
  kernels::TokenId last_ = -1;
  // Marks are tokens with no letter or digit. These are the ones that the answer has used so far, and the one
  // that last followed each token.
  std::set<kernels::TokenId> marks_;
  std::map<kernels::TokenId, kernels::TokenId> mark_after_;
};

}  // namespace troupe
