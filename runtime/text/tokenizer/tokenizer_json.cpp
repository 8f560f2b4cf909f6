#include <map>

#include "runtime/common/error.h"
#include "runtime/text/tokenizer/added_token_json.h"
#include "runtime/text/tokenizer/pipeline.h"
#include "runtime/text/unicode/unicode.h"

namespace troupe::tokenizer {
namespace {

using Node = SortedJson;

constexpr size_t kMaxSteps = 32;
// Each holds a copy of the text while the later steps run.
constexpr size_t kMaxRewritingPreTokenizers = 2;
constexpr size_t kMaxAffixTokens = 64;
constexpr std::string_view kGpt2Words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

bool has(const Node& node, const char* key) { return node.contains(key) && !node.at(key).is_null(); }
const std::string& text_of(const Node& node) { return node.get_ref<const std::string&>(); }
const std::string& type_of(const Node& step) { return text_of(step.at("type")); }

const std::string& setting_of(const Node& step, const char* key) {
  const std::string& text = text_of(step.at(key));
  if (text.size() > kMaxPatternBytes) refuse("a step's {} is longer than {} bytes", key, kMaxPatternBytes);
  return text;
}

void flatten(const Node& step, const char* list_key, std::vector<const Node*>& steps) {
  if (type_of(step) == "Sequence") {
    for (const Node& inner : step.at(list_key)) flatten(inner, list_key, steps);
  } else {
    steps.push_back(&step);
  }
  if (steps.size() > kMaxSteps) refuse("there are more than {} {}", kMaxSteps, list_key);
}

std::vector<const Node*> steps_of(const Node& root, const char* key, const char* list_key) {
  std::vector<const Node*> steps;
  if (has(root, key)) flatten(root.at(key), list_key, steps);
  return steps;
}

template <class Choice>
Choice choose(const std::string& name, const std::map<std::string, Choice>& choices, std::string_view what) {
  const auto found = choices.find(name);
  if (found == choices.end()) refuse("the {} {:.100} is not supported", what, name);
  return found->second;
}

Pattern read_pattern(const Node& step) {
  const Node& pattern = step.at("pattern");
  return has(pattern, "Regex") ? Pattern::regex(text_of(pattern.at("Regex")))
                               : Pattern::literal(setting_of(pattern, "String"));
}

Normalizer read_normalizer(const Node& step) {
  const std::string& type = type_of(step);
  if (type == "Replace") return replacing(read_pattern(step), setting_of(step, "content"));
  if (type == "Lowercase") return [](std::string_view text, Allowance&) { return unicode::to_lower(text); };
  if (type == "Prepend") {
    return [start = setting_of(step, "prepend")](std::string_view text, Allowance&) {
      return text.empty() ? "" : start + std::string(text);
    };
  }
  if (type == "Strip") {
    return [left = step.value("strip_left", true), right = step.value("strip_right", true)](
               std::string_view text, Allowance&) {
      if (left) text = unicode::trim_start(text, unicode::is_space);
      return std::string(right ? unicode::trim_end(text, unicode::is_space) : text);
    };
  }
  using enum unicode::Form;
  return normalizing(choose<unicode::Form>(type, {{"NFC", nfc}, {"NFD", nfd}, {"NFKC", nfkc}, {"NFKD", nfkd}},
                                           "normalizer"));
}

Delimiter read_delimiter(const Node& step) {
  return choose<Delimiter>(step.value("behavior", "Isolated"),
                           {{"Removed", Delimiter::removed},
                            {"Isolated", Delimiter::isolated},
                            {"MergedWithPrevious", Delimiter::merged_with_previous},
                            {"MergedWithNext", Delimiter::merged_with_next},
                            {"Contiguous", Delimiter::contiguous}},
                           "split behavior");
}

PrependMark read_prepend_scheme(const Node& step) {
  if (!step.value("add_prefix_space", true)) return PrependMark::never;
  using enum PrependMark;
  return choose<PrependMark>(step.value("prepend_scheme", "always"),
                             {{"always", always}, {"first", first}, {"never", never}}, "prepend_scheme");
}

void read_pre_tokenizer(const Node& step, std::vector<PreTokenizer>& steps) {
  const std::string& type = type_of(step);
  if (type == "ByteLevel") {
    if (step.value("add_prefix_space", true)) steps.push_back(prefixing_space());
    if (step.value("use_regex", true))
      steps.push_back(splitting(Pattern::regex(kGpt2Words), Delimiter::isolated));
    steps.push_back(spelling_bytes());
  } else if (type == "Metaspace") {
    const std::string& mark = setting_of(step, "replacement");
    steps.push_back(marking_spaces(mark, read_prepend_scheme(step)));
    if (step.value("split", true))
      steps.push_back(splitting(Pattern::literal(mark), Delimiter::merged_with_next));
  } else if (type == "Split") {
    steps.push_back(splitting(read_pattern(step), read_delimiter(step), step.value("invert", false)));
  } else if (type == "Digits") {
    const bool each = step.value("individual_digits", false);
    steps.push_back(splitting(Pattern::regex(each ? R"(\p{N})" : R"(\p{N}+)"), Delimiter::isolated));
  } else if (type == "Punctuation") {
    steps.push_back(splitting(Pattern::regex(R"([\p{P}$+<=>^`|~])"), read_delimiter(step)));
  } else if (type == "WhitespaceSplit") {
    steps.push_back(splitting(Pattern::regex(R"(\s+)"), Delimiter::removed));
  } else {
    refuse("the pre_tokenizer {:.100} is not supported", type);
  }
}

void read_pre_tokenizers(const std::vector<const Node*>& steps, Pipeline& pipeline) {
  size_t rewriting = 0;
  for (const Node* step : steps) {
    rewriting += type_of(*step) == "ByteLevel" || type_of(*step) == "Metaspace";
    if (rewriting > kMaxRewritingPreTokenizers)
      refuse("over {} pre_tokenizers are ByteLevel or Metaspace", kMaxRewritingPreTokenizers);
    read_pre_tokenizer(*step, pipeline.pre_tokenizers);
  }
}

int32_t id_in(const Vocabulary& vocabulary, std::string_view name) {
  const auto id = vocabulary.find(name);
  if (!id) refuse("the model uses the token '{:.100}', which its vocab lacks", name);
  return *id;
}

// Either "left right" or ["left", "right"].
std::pair<std::string, std::string> read_merge(const Node& merge) {
  if (!merge.is_string()) return {merge.at(0), merge.at(1)};
  const std::string& both = text_of(merge);
  const size_t space = both.find(' ');
  if (space == std::string::npos) refuse("the merge '{:.100}' is not a pair", both);
  return {both.substr(0, space), both.substr(space + 1)};
}

void read_model(const Node& model, Allowance& allowance, Pipeline& pipeline) {
  // Older files, such as GPT-2's, name no type.
  const std::string type = model.value("type", "BPE");
  if (type != "BPE") refuse("the model type {:.100} is not supported, only BPE", type);
  for (const char* option : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    if (has(model, option) && model.at(option) != Node("") && model.at(option) != 0) {
      refuse("the model's {} is not supported", option);
    }
  }
  Vocabulary& vocabulary = pipeline.vocabulary;
  for (const auto& [name, id] : model.at("vocab").get_ref<const Node::object_t&>()) {
    allowance.spend(name.size());
    vocabulary.add(name, read_token_id(id));
  }

  Bpe& bpe = pipeline.bpe;
  if (has(model, "unk_token")) bpe.unknown = vocabulary.find(text_of(model.at("unk_token")));
  bpe.fuse_unknown = model.value("fuse_unk", false);
  bpe.byte_fallback = model.value("byte_fallback", false);
  bpe.whole_words_first = model.value("ignore_merges", false);
  int32_t rank = 0;
  for (const Node& merge : model.at("merges")) {
    const auto [left, right] = read_merge(merge);
    allowance.spend(1 + left.size() + right.size());
    bpe.add_merge(id_in(vocabulary, left), id_in(vocabulary, right), id_in(vocabulary, left + right), rank++);
  }
}

void read_post_processor(const Node& step, Pipeline& pipeline) {
  if (type_of(step) == "ByteLevel") return;  // only adjusts offsets
  if (type_of(step) != "TemplateProcessing")
    refuse("the post_processor {:.100} is not supported", type_of(step));
  bool after_text = false;
  size_t prefix_tokens = 0;
  for (const Node& item : step.at("single")) {
    if (item.contains("Sequence")) {
      if (after_text) refuse("the post_processor repeats the text");
      after_text = true;
      continue;
    }
    const std::string& name = text_of(item.at("SpecialToken").at("id"));
    for (const Node& listed : step.at("special_tokens").at(name).at("ids")) {
      const int64_t id = read_token_id(listed);
      check_token("", id);
      auto& tokens = after_text ? pipeline.suffix : pipeline.prefix;
      tokens.insert(after_text ? tokens.end() : tokens.begin() + prefix_tokens++, static_cast<int32_t>(id));
      if (tokens.size() > kMaxAffixTokens) refuse("the post_processor adds over {} tokens", kMaxAffixTokens);
    }
  }
}

TokenDecoder replacing_in_token(const std::string& from, const std::string& to) {
  if (from.empty() || to.size() > from.size()) refuse("a decoder that lengthens tokens is not supported");
  return [from, to](std::string_view name) { return replace_all(name, from, to); };
}

// Streaming needs each token's bytes by itself, so only the first token may depend on its place.
void read_decoder(const std::vector<const Node*>& steps, Allowance& allowance, Pipeline& pipeline) {
  std::vector<TokenDecoder> decoders;
  if (steps.empty()) {
    decoders.emplace_back([](std::string_view name) { return " " + std::string(name); });
    pipeline.leading_space = LeadingSpace::first_dropped;
  }
  bool fused = false;
  for (const Node* step : steps) {
    const std::string& type = type_of(*step);
    if (type == "Fuse") {
      fused = true;
    } else if (fused && type == "Strip" && step->at("content") == " " && step->at("start") <= 1 &&
               step->at("stop") == 0) {
      if (step->at("start") == 1) pipeline.leading_space = LeadingSpace::first_dropped;
    } else if (!fused && type == "ByteLevel") {
      decoders.emplace_back(decode_byte_level);
      fused = true;
    } else if (!fused && type == "ByteFallback") {
      decoders.emplace_back(decode_byte_fallback);
    } else if (!fused && type == "Replace" && has(step->at("pattern"), "String")) {
      decoders.push_back(
          replacing_in_token(setting_of(step->at("pattern"), "String"), setting_of(*step, "content")));
    } else if (!fused && type == "Metaspace") {
      decoders.push_back(replacing_in_token(setting_of(*step, "replacement"), " "));
      if (read_prepend_scheme(*step) != PrependMark::never)
        pipeline.leading_space = LeadingSpace::all_dropped;
    } else {
      refuse("the decoder {:.100} is not supported in this form or place", type);
    }
  }
  pipeline.set_decoder(
      [decoders](std::string_view name) {
        std::string bytes(name);
        for (const TokenDecoder& decoder : decoders) bytes = decoder(bytes);
        return bytes;
      },
      allowance);
}

}  // namespace

// The file's truncation and padding are ignored. They are a trainer's settings, which transformers also turns
// off when it encodes.
Pipeline read_tokenizer_json(std::string_view bytes) {
  const Node root = parse_sorted_json(bytes, "the file");
  Pipeline pipeline;
  Allowance allowance(bytes.size());
  read_model(root.at("model"), allowance, pipeline);
  if (has(root, "added_tokens")) {
    check_added_token_count(root.at("added_tokens").size());
    for (const Node& entry : root.at("added_tokens"))
      pipeline.added_tokens.push_back(read_added_token(entry));
  }
  for (const Node* step : steps_of(root, "normalizer", "normalizers")) {
    pipeline.normalizers.push_back(read_normalizer(*step));
  }
  read_pre_tokenizers(steps_of(root, "pre_tokenizer", "pretokenizers"), pipeline);
  for (const Node* step : steps_of(root, "post_processor", "processors"))
    read_post_processor(*step, pipeline);
  read_decoder(steps_of(root, "decoder", "decoders"), allowance, pipeline);
  return pipeline;
}

}  // namespace troupe::tokenizer
