#include <sentencepiece_processor.h>

#include "runtime/common/error.h"
#include "runtime/text/tokenizer/pipeline.h"
#include "runtime/text/unicode/unicode.h"

namespace troupe::tokenizer {
namespace {

using sentencepiece::SentencePieceProcessor;

std::vector<int> encode_with(const SentencePieceProcessor& processor, std::string_view text) {
  std::vector<int> ids;
  const auto status = processor.Encode(text, &ids);
  if (!status.ok()) refuse("SentencePiece can't encode the text: {}", status.message());
  return ids;
}

bool adds_leading_space(const SentencePieceProcessor& processor) {
  const std::vector<int> ids = encode_with(processor, "a");
  return !ids.empty() && processor.IdToPiece(ids[0]).starts_with(kSpaceMark);
}

}  // namespace

Pipeline read_sentencepiece(std::string_view bytes, bool legacy) {
  if (bytes.starts_with("version https://git-lfs"))
    refuse("the file is a Git LFS pointer; run `git lfs pull`");
  const auto processor = std::make_shared<SentencePieceProcessor>();
  if (!processor->LoadFromSerializedProto(bytes).ok()) refuse("the file is not a SentencePiece model");

  Pipeline pipeline;
  for (int id = 0; id < processor->GetPieceSize(); ++id) {
    const std::string& name = processor->IdToPiece(id);
    if (!unicode::is_valid(name)) refuse("token {} is not valid UTF-8", id);
    pipeline.vocabulary.add(name, id);
    if (processor->IsControl(id) || processor->IsUnknown(id)) {
      pipeline.added_tokens.push_back({.content = name, .id = id, .special = true});
    }
  }
  pipeline.set_decoder(
      [](std::string_view name) { return decode_byte_fallback(replace_all(name, kSpaceMark, " ")); });

  const bool leading_space = adds_leading_space(*processor);
  if (leading_space) pipeline.leading_space = LeadingSpace::first_dropped;
  pipeline.model = [processor, leading_space, legacy](const Vocabulary&, Piece piece,
                                                      std::vector<int32_t>& tokens) {
    // The library can't be told to leave that space out, so a character that merges with nothing takes it.
    const bool spaced = piece.starts_input && !piece.text.starts_with(' ');
    const std::string lead = leading_space && !legacy && !spaced ? "\U0010FFFD" : "";
    const std::vector<int> ids = encode_with(*processor, lead + std::string(piece.text));
    const size_t skipped = std::min(encode_with(*processor, lead).size(), ids.size());
    tokens.insert(tokens.end(), ids.begin() + skipped, ids.end());
  };
  return pipeline;
}

}  // namespace troupe::tokenizer
