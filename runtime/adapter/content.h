#pragma once

// An adapter as the store keeps it and as it travels: one safetensors file, named by its SHA-256.
// Its tensors are as trained, never relative to a base. docs/store.md describes the format.

#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "runtime/common/spool.h"
#include "runtime/model/safetensors.h"

namespace troupe {

inline constexpr int kContentFormatVersion = 1;
inline constexpr size_t kMaxContentBytes = size_t{32} << 30;
inline constexpr size_t kMaxAdapterTextBytes = 64 << 20;  // of all its text files together

using NamedTensors = std::map<std::string, TensorView>;
using NamedFiles = std::map<std::string, std::string>;  // name → bytes

// Immutable, cheap to copy, and safe to read from several threads.
class AdapterContent {
 public:
  // Trusts nothing. Only check_adapter says whether the content can be served.
  explicit AdapterContent(std::string bytes);
  // The same with no copy, for a mapped file or a receive buffer that `owner` keeps alive.
  AdapterContent(std::string_view bytes, std::shared_ptr<const void> owner);
  explicit AdapterContent(const SharedBytes& bytes) : AdapterContent(bytes.view, bytes.owner) {}
  // Equal arguments give equal bytes.
  AdapterContent(std::string_view config, const NamedTensors& tensors, const NamedFiles& text_files);

  std::string_view bytes() const;
  // The SHA-256 of bytes(), in hexadecimal.
  const std::string& hash() const;

  // The text of adapter_config.json.
  const std::string& config() const;
  const NamedTensors& tensors() const;
  // The adapter's own tokenizer, chat template and generation settings. Often empty.
  const NamedFiles& text_files() const;

 private:
  struct Parsed;
  std::shared_ptr<const Parsed> parsed_;
};

inline constexpr std::string_view kAdapterConfigFile = "adapter_config.json";
// The text files that an adapter may bring.
std::span<const std::string_view> adapter_text_file_names();

}  // namespace troupe
