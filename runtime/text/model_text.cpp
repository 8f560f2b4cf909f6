#include "runtime/text/model_text.h"

#include <algorithm>

#include "runtime/common/error.h"
#include "runtime/common/files.h"
#include "runtime/text/chat_template.h"
#include "runtime/text/detokenizer.h"
#include "runtime/text/pipeline_cache.h"
#include "runtime/text/text_config.h"
#include "runtime/text/tokenizer/tokenizer.h"
#include "runtime/text/unicode/unicode.h"

namespace troupe {

using tokenizer::Pipeline;
using tokenizer::Tokenizer;

struct ModelText::Parts {
  TextConfig config;
  std::shared_ptr<PipelineCache> cache;
  std::shared_ptr<const Pipeline> pipeline;
  std::string vocabulary_file;

  std::shared_ptr<const Tokenizer> tokenizer;
  std::vector<int32_t> prefix;
  std::vector<int32_t> suffix;
  std::optional<ChatTemplate> chat;
  std::string chat_error;  // a base whose template can't be read still serves plain prompts
  std::map<std::string, std::string> replaced_templates;
  std::vector<int32_t> eos_tokens;
  size_t own_memory_bytes = 0;
  SamplingDefaults adapter_defaults;

  void load_pipeline(const TextFiles::value_type& file) {
    pipeline = cache->get(file.first, file.second, config.legacy.value_or(true));
    vocabulary_file = file.first;
  }

  std::vector<int32_t> named_token(const std::string& name) const {
    const auto named = config.named_tokens.find(name);
    const auto id = named == config.named_tokens.end() ? std::nullopt : tokenizer->find(named->second);
    return id ? std::vector{*id} : std::vector<int32_t>{};
  }

  void set_special_tokens() {
    prefix = pipeline->prefix;
    suffix = pipeline->suffix;
    if (vocabulary_file == "tokenizer.model") {
      config.named_tokens.insert({{"bos_token", "<s>"}, {"eos_token", "</s>"}});
      if (config.add_bos.value_or(true)) prefix = named_token("bos_token");
      if (config.add_eos.value_or(false)) suffix = named_token("eos_token");
    }
    for (const int32_t id : named_token("eos_token")) config.eos_tokens.insert(id);
    eos_tokens.assign(config.eos_tokens.begin(), config.eos_tokens.end());
  }

  // Trainers often bring a template whose turns end with a token that no config calls EOS.
  void stop_at_end_of_turn() {
    const std::string ending = chat->text_after_answer();
    std::string start(unicode::trim_start(ending, unicode::is_space).substr(0, tokenizer::kMaxTokenBytes));
    const auto tokens = tokenizer->encode(unicode::take_finished(start), tokenizer::kMaxTextTokens);
    if (tokens && !tokens->empty() && tokenizer->is_special(tokens->front()))
      config.eos_tokens.insert(tokens->front());
  }
};

TextFiles read_text_files(const std::filesystem::path& folder) {
  TextFiles files;
  for (const std::string_view name : kTextFileNames) {
    if (exists(folder / name)) files.emplace(name, read_file(folder / name, kMaxTextFileBytes));
  }
  return files;
}

ModelText::ModelText(TextFiles files) {
  const auto* file = find_vocabulary_file(files);
  if (!file) fail(ErrorKind::not_found, "the model has no tokenizer.json, tokenizer.model or qwen.tiktoken");
  auto parts = std::make_shared<Parts>(Parts{TextConfig(files), std::make_shared<PipelineCache>()});
  parts->load_pipeline(*file);
  files.clear();
  parts->tokenizer = std::make_shared<Tokenizer>(parts->pipeline, parts->config.added_tokens);
  parts->set_special_tokens();
  try {
    parts->chat.emplace(parts->config.chat_templates, parts->config.named_tokens);
  } catch (const Error& error) {
    parts->chat_error = error.what();
  }
  parts_ = std::move(parts);
}

ModelText ModelText::overlaid_with(TextFiles adapter_files) const {
  if (adapter_files.empty()) return *this;
  const Parts& base = *parts_;
  auto parts = std::make_shared<Parts>(
      Parts{TextConfig(adapter_files), base.cache, base.pipeline, base.vocabulary_file});
  TextConfig& config = parts->config;
  if (config.chat_templates == base.replaced_templates) config.chat_templates.clear();
  const bool own_template =
      !config.chat_templates.empty() && config.chat_templates != base.config.chat_templates;
  parts->adapter_defaults = config.sampling;
  config.inherit(base.config);
  if (const auto* file = find_vocabulary_file(adapter_files)) parts->load_pipeline(*file);
  adapter_files.clear();

  const bool same_pipeline = parts->pipeline == base.pipeline;
  const bool same_tokenizer = same_pipeline && config.added_tokens.empty();
  if (same_pipeline) {
    config.added_tokens.insert(config.added_tokens.begin(), base.config.added_tokens.begin(),
                               base.config.added_tokens.end());
  }
  parts->tokenizer =
      same_tokenizer ? base.tokenizer : std::make_shared<Tokenizer>(parts->pipeline, config.added_tokens);
  for (const int32_t id : base.eos_tokens) {
    if (parts->tokenizer->token_bytes(id) == token_bytes(id)) config.eos_tokens.insert(id);
  }

  if (own_template || base.chat) parts->chat.emplace(config.chat_templates, config.named_tokens);
  parts->chat_error = base.chat_error;
  if (own_template) parts->stop_at_end_of_turn();
  parts->set_special_tokens();
  parts->own_memory_bytes = config.memory_bytes() + (same_tokenizer ? 0 : parts->tokenizer->memory_bytes()) +
                            (same_pipeline ? 0 : parts->pipeline->memory_bytes());
  return ModelText(std::move(parts));
}

ModelText ModelText::with_chat_template(const std::string& source) const {
  auto parts = std::make_shared<Parts>(*overlaid_with({{"chat_template.jinja", source}}).parts_);
  parts->replaced_templates = parts_->config.chat_templates;
  return ModelText(std::move(parts));
}

std::vector<int32_t> ModelText::encode(std::string_view text, bool add_special_tokens) const {
  auto tokens = encode_at_most(tokenizer::kMaxTextTokens, text, add_special_tokens);
  if (!tokens) refuse("the text has over {} tokens", tokenizer::kMaxTextTokens);
  return std::move(*tokens);
}

std::optional<std::vector<int32_t>> ModelText::encode_at_most(size_t max_tokens, std::string_view text,
                                                              bool add_special_tokens) const {
  auto tokens = parts_->tokenizer->encode(text, max_tokens);
  if (tokens && add_special_tokens) {
    tokens->insert(tokens->begin(), parts_->prefix.begin(), parts_->prefix.end());
    tokens->insert(tokens->end(), parts_->suffix.begin(), parts_->suffix.end());
    if (tokens->size() > max_tokens) tokens.reset();
  }
  return tokens;
}

std::string ModelText::decode(std::span<const int32_t> tokens, bool skip_special_tokens) const {
  Detokenizer detokenizer(*this, {}, skip_special_tokens);
  std::string text;
  for (const int32_t token : tokens) {
    text += detokenizer.push(token);
    if (text.size() > tokenizer::kMaxTextBytes)
      refuse("the tokens make over {} bytes", tokenizer::kMaxTextBytes);
  }
  return text + detokenizer.finish();
}

std::string_view ModelText::token_bytes(int32_t token) const { return parts_->tokenizer->token_bytes(token); }

std::string ModelText::first_token_bytes(int32_t token) const {
  std::string bytes(token_bytes(token));
  const tokenizer::LeadingSpace rule = parts_->pipeline->leading_space;
  if (rule == tokenizer::LeadingSpace::first_dropped && bytes.starts_with(' ')) bytes.erase(0, 1);
  if (rule == tokenizer::LeadingSpace::all_dropped) std::erase(bytes, ' ');
  return bytes;
}

bool ModelText::is_special(int32_t token) const { return parts_->tokenizer->is_special(token); }

int32_t ModelText::vocabulary_size() const { return parts_->tokenizer->size(); }

bool ModelText::has_chat_template() const { return !parts_->config.chat_templates.empty(); }

bool ModelText::template_mentions(std::string_view text) const {
  return std::ranges::any_of(parts_->config.chat_templates,
                             [&](const auto& each) { return each.second.find(text) != std::string::npos; });
}

bool ModelText::has_token(const std::string& name) const { return parts_->tokenizer->find(name).has_value(); }

std::shared_ptr<const void> ModelText::tokenizer_identity() const { return parts_->tokenizer; }

std::string ModelText::render_chat(const Chat& chat) const {
  if (!parts_->chat) throw Error(ErrorKind::invalid, parts_->chat_error, "messages");
  return parts_->chat->render(chat);
}

const std::vector<int32_t>& ModelText::eos_tokens() const { return parts_->eos_tokens; }

std::optional<int32_t> ModelText::padding_token() const { return parts_->config.padding_token; }

std::string SamplingDefaults::json() const {
  std::string fields;
  const auto add = [&](const char* name, const auto& value) {
    if (value) fields += fmt::format("{}\"{}\": {}", fields.empty() ? "" : ", ", name, *value);
  };
  add("temperature", temperature);
  add("top_k", top_k);
  add("top_p", top_p);
  add("min_p", min_p);
  add("repetition_penalty", repetition_penalty);
  add("max_new_tokens", max_new_tokens);
  return "{" + fields + "}";
}

const SamplingDefaults& ModelText::sampling_defaults() const { return parts_->config.sampling; }

const SamplingDefaults& ModelText::adapter_defaults() const { return parts_->adapter_defaults; }
size_t ModelText::own_memory_bytes() const { return parts_->own_memory_bytes; }

}  // namespace troupe
