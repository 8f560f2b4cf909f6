#include "runtime/text/text_config.h"

#include <algorithm>
#include <cmath>

#include "runtime/common/error.h"
#include "runtime/common/files.h"
#include "runtime/text/tokenizer/added_token_json.h"
#include "runtime/text/tokenizer/vocabulary.h"
#include "runtime/text/unicode/unicode.h"

namespace troupe {
namespace {

using tokenizer::AddedToken;

constexpr size_t kMaxNamedTokens = 256;
constexpr size_t kMaxEosTokens = 1024;

// Qwen 1 builds this prompt in Python, and names it only by its chat_format.
constexpr std::string_view kQwenChatTemplate =
    "{% if messages[0].role != 'system' %}"
    "{{ '<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n' }}"
    "{% endif %}{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}";

const SortedJson& member_or_null(const SortedJson& object, const char* key) {
  static const SortedJson null;
  return object.contains(key) ? object.at(key) : null;
}

template <class Setting>
void read_setting(const SortedJson& object, const char* key, std::optional<Setting>& setting) {
  const SortedJson& value = member_or_null(object, key);
  if (value.is_null()) return;
  if (value.is_number() && std::abs(value.get<double>()) > INT32_MAX) refuse("{} is out of range", key);
  reading_file(key, [&] { setting = value.get<Setting>(); });
}

template <class Setting>
void inherit_setting(std::optional<Setting>& setting, const std::optional<Setting>& base) {
  if (!setting) setting = base;
}

bool describes_token(const SortedJson& entry) { return entry.is_string() || entry.contains("content"); }

AddedToken read_special_token(const SortedJson& entry) {
  AddedToken token = entry.is_string() ? AddedToken{.content = entry} : tokenizer::read_added_token(entry);
  token.special = true;
  return token;
}

void read_special_tokens(const SortedJson& object, TextConfig& config) {
  const auto add = [&](const std::string& name, const SortedJson& entry) {
    config.added_tokens.push_back(read_special_token(entry));
    tokenizer::check_added_token_count(config.added_tokens.size());
    if (name.ends_with("_token")) config.named_tokens[name] = config.added_tokens.back().content;
    if (config.named_tokens.size() > kMaxNamedTokens) refuse("over {} tokens have a name", kMaxNamedTokens);
  };
  // New ids are given out in this order.
  for (const std::string name :
       {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}) {
    if (object.contains(name) && describes_token(object.at(name))) add(name, object.at(name));
  }
  for (const char* list : {"additional_special_tokens", "extra_special_tokens"}) {
    if (!object.contains(list)) continue;
    for (const auto& entry : object.at(list).items()) add(entry.key(), entry.value());
  }
}

void read_chat_templates(const SortedJson& object, TextConfig& config) {
  const SortedJson& templates = member_or_null(object, "chat_template");
  if (templates.is_string()) {
    config.chat_templates = {{"default", templates}};
  } else {
    for (const SortedJson& entry : templates) {
      const std::string name = entry.at("name");
      if (name == "default" || name == "tool_use") config.chat_templates[name] = entry.at("template");
    }
  }
}

std::map<std::string, std::string> read_template_files(const TextFiles& files) {
  std::map<std::string, std::string> templates;
  for (const auto& [name, path] : {std::pair("default", "chat_template.jinja"),
                                   {"tool_use", "additional_chat_templates/tool_use.jinja"}}) {
    const auto file = files.find(path);
    if (file == files.end()) continue;
    refuse_lfs_pointer(file->second, file->first);
    templates[name] = unicode::without_byte_order_mark(file->second);
  }
  return templates;
}

void read_tokenizer_config(const SortedJson& object, TextConfig& config) {
  const SortedJson& by_id = member_or_null(object, "added_tokens_decoder");
  tokenizer::check_added_token_count(by_id.size());
  for (const auto& [id, entry] : by_id.items()) {
    config.added_tokens.push_back(tokenizer::read_added_token(entry));
    config.added_tokens.back().id =
        tokenizer::read_token_id(parse_sorted_json(id, "an id in added_tokens_decoder"));
  }
  read_special_tokens(object, config);
  read_setting(object, "add_bos_token", config.add_bos);
  read_setting(object, "add_eos_token", config.add_eos);
  read_setting(object, "legacy", config.legacy);
  read_chat_templates(object, config);
}

// added_tokens.json has only names and ids. What the configs call special is special.
void read_token_ids(const SortedJson& object, TextConfig& config) {
  tokenizer::check_added_token_count(object.size());
  std::set<std::string> special;
  for (const AddedToken& token : config.added_tokens) special.insert(token.content);
  for (const auto& [content, id] : object.items()) {
    config.added_tokens.push_back(
        {.content = content, .id = tokenizer::read_token_id(id), .special = special.contains(content)});
  }
}

void read_eos_tokens(const SortedJson& object, TextConfig& config) {
  if (object.contains("text_config")) read_eos_tokens(object.at("text_config"), config);
  if (!object.contains("eos_token_id")) return;
  // A loop over a number visits it once, and a loop over null not at all.
  for (const SortedJson& id : object.at("eos_token_id")) {
    if (!id.is_number_integer() || id > tokenizer::kMaxTokenId) refuse("eos_token_id must hold token ids");
    if (id >= 0) config.eos_tokens.insert(id.get<int32_t>());
    if (config.eos_tokens.size() > kMaxEosTokens) refuse("eos_token_id has over {} ids", kMaxEosTokens);
  }
}

void read_model_config(const SortedJson& object, TextConfig& config) {
  read_eos_tokens(object, config);
  const SortedJson& text = object.contains("text_config") ? object.at("text_config") : object;
  if (const auto id = text.find("pad_token_id"); id != text.end() && id->is_number_integer())
    config.padding_token = id->get<int32_t>();
}

void read_generation_config(const SortedJson& object, TextConfig& config) {
  read_eos_tokens(object, config);
  read_setting(object, "temperature", config.sampling.temperature);
  if (member_or_null(object, "do_sample") == false) config.sampling.temperature = 0;
  read_setting(object, "top_k", config.sampling.top_k);
  read_setting(object, "top_p", config.sampling.top_p);
  read_setting(object, "min_p", config.sampling.min_p);
  read_setting(object, "repetition_penalty", config.sampling.repetition_penalty);
  read_setting(object, "max_new_tokens", config.sampling.max_new_tokens);
  if (config.chat_templates.empty() && member_or_null(object, "chat_format") == "chatml") {
    config.chat_templates["default"] = kQwenChatTemplate;
    config.named_tokens["eos_token"] = "<|im_end|>";
  }
}

}  // namespace

void reading_file(std::string_view name, const std::function<void()>& read) {
  try {
    read();
  } catch (const Error& error) {
    refuse("{}: {}", name, error.what());
  } catch (const SortedJson::exception& error) {
    const std::string_view cause = error.what();
    refuse("{}: {:.300}", name, cause.substr(cause.find("] ") + 2));
  }
}

TextConfig::TextConfig(const TextFiles& files) {
  const auto read = [&](const std::string& name, void (*read_object)(const SortedJson&, TextConfig&)) {
    const auto file = files.find(name);
    if (file == files.end()) return;
    if (file->second.size() > kMaxConfigBytes) refuse("{} is longer than {} bytes", name, kMaxConfigBytes);
    const SortedJson object = parse_sorted_json(file->second, name);
    if (!object.is_object()) refuse("{} must hold a JSON object", name);
    reading_file(name, [&] { read_object(object, *this); });
  };
  const auto has_id = [](const AddedToken& token) { return token.id >= 0; };

  read("chat_template.json", read_chat_templates);
  read("tokenizer_config.json", read_tokenizer_config);
  // As in transformers, the two older files count only where there is no added_tokens_decoder.
  if (std::ranges::none_of(added_tokens, has_id)) {
    read("special_tokens_map.json", read_special_tokens);
    if (!files.contains("tokenizer.json")) read("added_tokens.json", read_token_ids);
  }
  std::stable_partition(added_tokens.begin(), added_tokens.end(), has_id);
  if (auto own_files = read_template_files(files); !own_files.empty()) chat_templates = std::move(own_files);
  read("config.json", read_model_config);
  read("generation_config.json", read_generation_config);
}

size_t TextConfig::memory_bytes() const {
  constexpr size_t kParsedBytesPerTemplateByte = 200;
  size_t bytes = tokenizer::memory_bytes_of(added_tokens);
  for (const auto& [name, token] : named_tokens) bytes += 2 * (name.size() + token.size());
  for (const auto& [name, source] : chat_templates) bytes += kParsedBytesPerTemplateByte * source.size();
  return bytes;
}

void TextConfig::inherit(const TextConfig& base) {
  named_tokens.insert(base.named_tokens.begin(), base.named_tokens.end());
  if (chat_templates.empty()) chat_templates = base.chat_templates;
  inherit_setting(add_bos, base.add_bos);
  inherit_setting(add_eos, base.add_eos);
  inherit_setting(padding_token, base.padding_token);
  inherit_setting(legacy, base.legacy);
  inherit_setting(sampling.temperature, base.sampling.temperature);
  inherit_setting(sampling.top_k, base.sampling.top_k);
  inherit_setting(sampling.top_p, base.sampling.top_p);
  inherit_setting(sampling.min_p, base.sampling.min_p);
  inherit_setting(sampling.repetition_penalty, base.sampling.repetition_penalty);
  inherit_setting(sampling.max_new_tokens, base.sampling.max_new_tokens);
}

}  // namespace troupe
