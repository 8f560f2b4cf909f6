#include "runtime/text/tokenizer/tokenizer.h"

#include <map>

#include "runtime/common/error.h"
#include "runtime/text/unicode/unicode.h"

namespace troupe::tokenizer {

Tokenizer::Tokenizer(std::shared_ptr<const Pipeline> pipeline, const std::vector<AddedToken>& more_tokens)
    : pipeline_(std::move(pipeline)), size_(static_cast<int32_t>(pipeline_->token_bytes.size())) {
  std::map<int32_t, AddedToken> by_id;
  Allowance allowance(memory_bytes_of(pipeline_->added_tokens) + memory_bytes_of(more_tokens));
  for (const auto* list : {&pipeline_->added_tokens, &more_tokens}) {
    for (AddedToken token : *list) {
      allowance.spend(token.content.size());
      if (token.content.empty() || (token.id < 0 && added_ids_.contains(token.content))) continue;
      if (token.id < 0) token.id = find(token.content).value_or(size_);
      check_token(token.content, token.id);
      const auto id = static_cast<int32_t>(token.id);
      size_ = std::max(size_, id + 1);
      added_ids_[token.content] = id;
      by_id[id] = std::move(token);
      check_added_token_count(std::max(by_id.size(), added_ids_.size()));
    }
  }

  for (auto& [id, token] : by_id) {
    if (token.normalized) token.content = normalize(token.content, allowance);
    check_token(token.content, id);
    allowance.spend(token.content.size());
    if ((added_bytes_ += token.content.size()) > kMaxAddedTokenBytes)
      refuse("the added tokens exceed {} bytes", kMaxAddedTokenBytes);
    added_[id] = {pipeline_->decoder(token.content), token.special};
    (token.normalized ? normalized_matcher_ : raw_matcher_).add(token);
  }
}

std::optional<std::vector<int32_t>> Tokenizer::encode(std::string_view text, size_t max_tokens) const {
  if (text.size() > kMaxTextBytes)
    refuse("the text has {} bytes; the limit is {}", text.size(), kMaxTextBytes);
  if (!unicode::is_valid(text)) refuse("the text is not valid UTF-8");
  Allowance allowance(text.size(), max_tokens);
  std::vector<int32_t> tokens;
  try {
    raw_matcher_.split({text, true}, allowance, tokens, [&](Piece raw) {
      normalized_matcher_.split({normalize(raw.text, allowance), raw.starts_input}, allowance, tokens,
                                [&](Piece plain) { encode_piece(plain, 0, allowance, tokens); });
    });
  } catch (const TooManyTokens&) {
    return std::nullopt;
  }
  return tokens;
}

std::string Tokenizer::normalize(std::string_view text, Allowance& allowance) const {
  std::string result(text);
  for (const Normalizer& normalizer : pipeline_->normalizers) {
    result = normalizer(result, allowance);
    allowance.check_size(result.size());
    allowance.spend(result.size());
  }
  return result;
}

void Tokenizer::encode_piece(Piece piece, size_t step, Allowance& allowance,
                             std::vector<int32_t>& tokens) const {
  allowance.check_size(std::max(piece.text.size(), tokens.size()));
  allowance.spend(piece.text.size());
  if (step < pipeline_->pre_tokenizers.size()) {
    const auto next_step = [&](Piece part) { encode_piece(part, step + 1, allowance, tokens); };
    return pipeline_->pre_tokenizers[step](piece, allowance, std::cref(next_step));
  }
  const auto merge = [&](Piece word) {
    pipeline_->bpe.encode(pipeline_->vocabulary, word.text, allowance, tokens);
  };
  pipeline_->user_defined.split(piece, allowance, tokens, std::cref(merge));
  allowance.check_tokens(tokens.size());
}

size_t Tokenizer::memory_bytes() const {
  return 160 * added_ids_.size() + 3 * added_bytes_ + raw_matcher_.memory_bytes() +
         normalized_matcher_.memory_bytes();
}

std::optional<int32_t> Tokenizer::find(const std::string& name) const {
  const auto added = added_ids_.find(name);
  return added != added_ids_.end() ? added->second : pipeline_->vocabulary.find(name);
}

std::string_view Tokenizer::token_bytes(int32_t token) const {
  if (const auto added = added_.find(token); added != added_.end()) return added->second.bytes;
  if (token < 0 || token >= std::ssize(pipeline_->token_bytes)) return {};
  return pipeline_->token_bytes[token];
}

bool Tokenizer::is_special(int32_t token) const {
  const auto added = added_.find(token);
  return added != added_.end() && added->second.special;
}

}  // namespace troupe::tokenizer
