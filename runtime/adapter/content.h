#pragma once

// An adapter as the store keeps it and as it travels: one safetensors file, named by its SHA-256.
// Its tensors are as trained, never relative to a base. docs/store.md describes the format.

#include <filesystem>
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

  // adapter_config.json
  const std::string& config() const;
  const NamedTensors& tensors() const;
  // The adapter's own tokenizer, chat template and generation settings. Often empty.
  const NamedFiles& text_files() const;

 private:
  struct Parsed;
  std::shared_ptr<const Parsed> parsed_;
};

// Its links are resolved once, so that what is checked is what is read, whatever is swapped meanwhile.
struct AdapterFolder {
  explicit AdapterFolder(std::filesystem::path given);

  std::filesystem::path path;  // for messages
  std::filesystem::path real;  // empty if it can't be resolved
  bool is_private = false;     // nobody else writes in it
};

// Reads a folder that PEFT or a trainer saved. If it has no adapter_config.json, it stands for its last
// checkpoint-N subfolder, or for its only subfolder with an adapter. A missing folder is a not_found Error.
// Refuses weights of more than `max_bytes`, and takes twice their size in spools, or for a pickle in memory
// too.
AdapterContent import_adapter(const AdapterFolder& source, size_t max_bytes);
AdapterContent import_adapter(const std::filesystem::path& folder, size_t max_bytes = kMaxContentBytes);

// The most that import_adapter may make of the folder's weights, judged by their file's size.
size_t weight_bytes_at_most(const std::filesystem::path& folder);

// As read_file, but a link is followed only within `folder`, or to the blobs of the hub cache that holds it.
// Any other is a forbidden Error.
std::string read_adapter_file(const AdapterFolder& folder, const std::filesystem::path& name,
                              size_t max_bytes);

// What import_adapter reads, and so what is worth downloading:
inline constexpr std::string_view kAdapterConfigFile = "adapter_config.json";
// the first of these that exists,
std::span<const std::string_view> adapter_weight_file_names();
// and each of these that exists.
std::span<const std::string_view> adapter_text_file_names();

}  // namespace troupe
