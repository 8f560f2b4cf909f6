// SentencePiece's own library is not used: it trusts the file, so that a crafted one crashes it, and its
// work can't be limited. Field numbers are those of its sentencepiece_model.proto.

#include <algorithm>
#include <cmath>
#include <cstring>

#include "runtime/common/error.h"
#include "runtime/text/tokenizer/pipeline.h"
#include "runtime/text/tokenizer/protobuf.h"
#include "runtime/text/unicode/unicode.h"

namespace troupe::tokenizer {
namespace {

struct ScoredToken {
  enum Type : uint64_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };
  std::string_view name;
  float score = 0;
  uint64_t type = kNormal;
};

struct SpaceRules {
  bool add_dummy_prefix = true;
  bool remove_extra_whitespaces = true;
  bool legacy = true;
};

struct ModelProto {
  std::vector<ScoredToken> tokens;
  bool is_bpe = false;
  bool byte_fallback = false;
  SpaceRules spaces;
};

ScoredToken read_scored_token(std::string_view message) {
  ScoredToken token;
  for_each_field(message, [&](const ProtobufField& field) {
    if (field.number == 1) token.name = field.bytes;
    if (field.number == 2 && field.bytes.size() == sizeof(float))
      std::memcpy(&token.score, field.bytes.data(), sizeof(float));
    if (field.number == 3) token.type = field.integer;
  });
  if (token.name.empty() || !unicode::is_valid(token.name)) refuse("a token is empty or not valid UTF-8");
  if (std::isnan(token.score)) refuse("the token '{:.100}' has no valid score", token.name);
  if (token.type == ScoredToken::kUnused) refuse("tokens of the type UNUSED are not supported");
  return token;
}

void read_trainer_spec(std::string_view message, ModelProto& model) {
  for_each_field(message, [&](const ProtobufField& field) {
    if (field.number == 3) model.is_bpe = field.integer == 2;
    if (field.number == 24 && field.integer != 0) refuse("treat_whitespace_as_suffix is not supported");
    if (field.number == 35) model.byte_fallback = field.integer != 0;
  });
}

void read_normalizer_spec(std::string_view message, SpaceRules& spaces) {
  for_each_field(message, [&](const ProtobufField& field) {
    if (field.number == 2 && !field.bytes.empty())
      refuse("a precompiled_charsmap is not supported, only the normalization rule identity");
    if (field.number == 3) spaces.add_dummy_prefix = field.integer != 0;
    if (field.number == 4) spaces.remove_extra_whitespaces = field.integer != 0;
    if (field.number == 5 && field.integer == 0) refuse("escape_whitespaces must be on");
  });
}

ModelProto read_model_proto(std::string_view bytes) {
  ModelProto model;
  for_each_field(bytes, [&](const ProtobufField& field) {
    if (field.number == 1) model.tokens.push_back(read_scored_token(field.bytes));
    if (field.number == 2) read_trainer_spec(field.bytes, model);
    if (field.number == 3) read_normalizer_spec(field.bytes, model.spaces);
  });
  if (model.tokens.empty()) refuse("the file is not a SentencePiece model");
  if (!model.is_bpe) refuse("its model_type is not supported, only BPE");
  return model;
}

// The highest score merges first.
std::vector<int32_t> ranks_by_score(const std::vector<ScoredToken>& tokens) {
  std::vector<float> scores(tokens.size());
  std::ranges::transform(tokens, scores.begin(), &ScoredToken::score);
  std::ranges::sort(scores, std::greater());
  std::vector<int32_t> ranks(tokens.size());
  std::ranges::transform(tokens, ranks.begin(), [&](const ScoredToken& token) -> int32_t {
    if (token.type != ScoredToken::kNormal) return Bpe::kNeverMerged;
    return std::ranges::lower_bound(scores, token.score, std::greater()) - scores.begin();
  });
  return ranks;
}

std::string with_marked_spaces(Piece piece, const SpaceRules& rules, const Allowance& allowance) {
  const bool prefixed =
      rules.add_dummy_prefix && (rules.legacy || (piece.starts_input && !piece.text.starts_with(' ')));
  std::string text(prefixed ? kSpaceMark : "");
  bool after_space = prefixed || !rules.add_dummy_prefix;
  for (const char byte : piece.text) {
    if (byte != ' ') {
      text += byte;
    } else if (!after_space || !rules.remove_extra_whitespaces) {
      text += kSpaceMark;
      allowance.check_size(text.size());
    }
    after_space = byte == ' ';
  }
  while (rules.remove_extra_whitespaces && text.ends_with(kSpaceMark))
    text.resize(text.size() - kSpaceMark.size());
  return text;
}

}  // namespace

Pipeline read_sentencepiece(std::string_view bytes, bool legacy) {
  ModelProto model = read_model_proto(bytes);
  model.spaces.legacy = legacy;

  Pipeline pipeline;
  Allowance allowance(bytes.size());
  for (int32_t id = 0; id < std::ssize(model.tokens); ++id) {
    const ScoredToken& token = model.tokens[id];
    allowance.spend(token.name.size());
    pipeline.vocabulary.add(token.name, id);
    if (token.type == ScoredToken::kUnknown) pipeline.bpe.unknown = id;
    if (token.type == ScoredToken::kUnknown || token.type == ScoredToken::kControl) {
      pipeline.added_tokens.push_back({.content = std::string(token.name), .id = id, .special = true});
    } else if (token.type == ScoredToken::kUserDefined) {
      pipeline.user_defined.add({.content = std::string(token.name), .id = id});
    }
  }
  pipeline.pre_tokenizers = {[rules = model.spaces](Piece piece, Allowance& limits, const PieceSink& sink) {
    sink({with_marked_spaces(piece, rules, limits), piece.starts_input});
  }};
  pipeline.bpe.merge_by_spelling(ranks_by_score(model.tokens));
  pipeline.bpe.byte_fallback = model.byte_fallback;
  pipeline.bpe.fuse_unknown = !model.byte_fallback;
  pipeline.set_decoder(
      [](std::string_view name) { return decode_byte_fallback(replace_all(name, kSpaceMark, " ")); },
      allowance);
  if (model.spaces.add_dummy_prefix) pipeline.leading_space = LeadingSpace::first_dropped;
  return pipeline;
}

}  // namespace troupe::tokenizer
