#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <list>
#include <optional>

#include "runtime/common/files.h"
#include "runtime/model/safetensors.h"

namespace troupe {

// Whether the folder has a checkpoint, and not only its settings.
bool has_weight_files(const std::filesystem::path& folder);

// The tensors in a model folder's safetensors files. Each is claimed once, so that none goes unused
// unnoticed. A key may be given with or without `body`, the prefix of all but the head's.
class TensorFiles {
 public:
  using KeyTest = std::function<bool(std::string_view)>;  // of a key without its wrappers

  TensorFiles(const std::filesystem::path& folder, std::string body, const KeyTest& is_unused);

  const std::string& folder() const { return folder_; }
  bool has(const std::string& key) const {
    return floats_.contains(bare(key)) || others_.contains(bare(key));
  }
  bool has_floats(const std::string& key) const { return floats_.contains(bare(key)); }
  // These refuse a tensor that is missing or not as asked.
  TensorView claim(const std::string& key);
  TensorView claim(const std::string& key, const std::vector<int64_t>& shape);
  OtherTensor claim_bytes(const std::string& key, std::optional<size_t> bytes = std::nullopt);
  std::optional<std::string> first_unclaimed() const;

  // Call it after reading, from any thread. It releases the files' mapped memory now and then, or a process
  // would hold each weight twice.
  void count_read(size_t bytes) const;

 private:
  void open(const std::filesystem::path& path, const KeyTest& is_unused);
  std::string bare(std::string_view key) const;

  std::string folder_;
  std::string body_;
  std::list<MappedFile> files_;
  std::map<std::string, TensorView> floats_;
  std::map<std::string, OtherTensor> others_;
  mutable std::atomic<size_t> bytes_read_ = 0;
};

}  // namespace troupe
