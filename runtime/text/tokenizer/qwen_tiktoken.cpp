#include <numeric>
#include <sstream>

#include "runtime/common/base64.h"
#include "runtime/common/error.h"
#include "runtime/text/tokenizer/pipeline.h"
#include "runtime/text/unicode/unicode.h"

namespace troupe::tokenizer {
namespace {

// The file holds only the ranks. The rest is fixed by the Python code that ships with Qwen 1.
constexpr std::string_view kQwenWords =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr int kQwenExtraTokens = 205;

}  // namespace

Pipeline read_qwen_tiktoken(std::string_view bytes) {
  Pipeline pipeline;
  Allowance allowance(bytes.size());
  std::istringstream lines{std::string(unicode::without_byte_order_mark(bytes))};
  for (std::string token; lines >> token;) {
    allowance.spend(token.size());
    int64_t rank = 0;
    if (!(lines >> rank)) refuse("each line must hold a token in base64 and its rank");
    const std::string decoded = decode_base64(token).value_or("");
    if (decoded.empty()) refuse("a token is not in base64");
    pipeline.vocabulary.add(spell_bytes(decoded), rank);
  }
  if (pipeline.vocabulary.names().empty()) refuse("the file holds no tokens");

  for (const char* name : {"<|endoftext|>", "<|im_start|>", "<|im_end|>"}) {
    pipeline.added_tokens.push_back({.content = name, .special = true});
  }
  for (int extra = 0; extra < kQwenExtraTokens; ++extra) {
    pipeline.added_tokens.push_back({.content = fmt::format("<|extra_{}|>", extra), .special = true});
  }
  pipeline.normalizers = {normalizing(unicode::Form::nfc)};
  pipeline.pre_tokenizers = {splitting(Pattern::regex(kQwenWords), Delimiter::isolated), spelling_bytes()};
  std::vector<int32_t> ranks(pipeline.vocabulary.names().size());
  std::iota(ranks.begin(), ranks.end(), 0);
  pipeline.bpe.merge_by_spelling(std::move(ranks));
  pipeline.bpe.whole_words_first = true;
  pipeline.set_decoder(decode_byte_level, allowance);
  return pipeline;
}

}  // namespace troupe::tokenizer
