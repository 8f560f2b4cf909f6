#include "runtime/adapter/content.h"

#include <algorithm>

#include "runtime/common/base64.h"
#include "runtime/common/error.h"
#include "runtime/common/sha256.h"

namespace troupe {
namespace {

// The keys of the file's metadata. They are part of the store's format.
constexpr char kVersionKey[] = "troupe.format";
constexpr char kConfigKey[] = "troupe.config";
constexpr std::string_view kFilePrefix = "troupe.file.";

constexpr std::string_view kKeptTextFiles[] = {"added_tokens.json",
                                               "chat_template.jinja",
                                               "chat_template.json",
                                               "config.json",
                                               "generation_config.json",
                                               "qwen.tiktoken",
                                               "special_tokens_map.json",
                                               "tokenizer.json",
                                               "tokenizer.model",
                                               "tokenizer_config.json",
                                               "additional_chat_templates/tool_use.jinja"};

void check_text_files(const NamedFiles& files) {
  size_t total = 0;
  for (const auto& [name, bytes] : files) {
    if (!std::ranges::count(kKeptTextFiles, name)) refuse("an adapter can't hold a file named {:.100}", name);
    total += bytes.size();
  }
  if (total > kMaxAdapterTextBytes) {
    refuse("the adapter's tokenizer files have {} bytes; the limit is {}", total, kMaxAdapterTextBytes);
  }
}

SharedBytes write_content(std::string_view config, const NamedTensors& tensors,
                          const NamedFiles& text_files) {
  check_text_files(text_files);
  Safetensors file{.tensors = tensors};
  file.metadata[kVersionKey] = std::to_string(kContentFormatVersion);
  file.metadata[kConfigKey] = config;
  for (const auto& [name, bytes] : text_files)
    file.metadata[std::string(kFilePrefix) + name] = to_base64(bytes);
  Spool spool;
  write_safetensors(file, [&](std::string_view piece) { spool.append(piece); });
  return spool.take();
}

}  // namespace

struct AdapterContent::Parsed {
  std::shared_ptr<const void> owner;
  std::string_view bytes;
  std::string hash;
  std::string config;
  NamedTensors tensors;
  NamedFiles text_files;
};

AdapterContent::AdapterContent(std::string bytes) : AdapterContent(SharedBytes(std::move(bytes))) {}

AdapterContent::AdapterContent(std::string_view config, const NamedTensors& tensors,
                               const NamedFiles& text_files)
    : AdapterContent(write_content(config, tensors, text_files)) {}

AdapterContent::AdapterContent(std::string_view bytes, std::shared_ptr<const void> owner) {
  if (bytes.size() > kMaxContentBytes) {
    refuse("the adapter has {} bytes; the limit is {}", bytes.size(), kMaxContentBytes);
  }
  Safetensors file = parse_safetensors(bytes, "the adapter's content");
  const auto version = file.metadata.extract(kVersionKey);
  const auto config = file.metadata.extract(kConfigKey);
  if (!version || !config)
    refuse("this safetensors file is not an imported adapter; add the adapter's folder");
  if (version.mapped() != std::to_string(kContentFormatVersion)) {
    refuse("the adapter's content has format {:.20}, and this release reads format {}; upgrade Troupe",
           version.mapped(), kContentFormatVersion);
  }
  for (const auto& [key, other] : file.others) refuse("tensor {} has type {}", key, other.type);

  NamedFiles text_files;
  for (const auto& [key, text] : file.metadata) {
    if (!key.starts_with(kFilePrefix)) refuse("the adapter's content has an unknown entry, {:.100}", key);
    const std::string name = key.substr(kFilePrefix.size(), 100);
    std::optional<std::string> decoded = decode_base64(text);
    if (!decoded) refuse("the adapter's content is damaged: its {} is not in base64", name);
    text_files[name] = std::move(*decoded);
  }
  check_text_files(text_files);
  parsed_ = std::make_shared<const Parsed>(Parsed{std::move(owner), bytes, sha256_hex(bytes), config.mapped(),
                                                  std::move(file.tensors), std::move(text_files)});
}

std::string_view AdapterContent::bytes() const { return parsed_->bytes; }
const std::string& AdapterContent::hash() const { return parsed_->hash; }
const std::string& AdapterContent::config() const { return parsed_->config; }
const NamedTensors& AdapterContent::tensors() const { return parsed_->tensors; }
const NamedFiles& AdapterContent::text_files() const { return parsed_->text_files; }

std::span<const std::string_view> adapter_text_file_names() { return kKeptTextFiles; }

}  // namespace troupe
