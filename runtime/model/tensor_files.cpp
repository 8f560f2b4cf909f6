#include "runtime/model/tensor_files.h"

#include <algorithm>
#include <set>

#include "runtime/common/error.h"
#include "runtime/common/json.h"

namespace troupe {
namespace {

namespace fs = std::filesystem;

std::set<std::string> weight_files(const fs::path& folder) {
  if (fs::exists(folder / "model.safetensors")) return {"model.safetensors"};
  const fs::path index_path = folder / "model.safetensors.index.json";
  if (!fs::exists(index_path)) {
    fail(ErrorKind::not_found,
         "{} has neither model.safetensors nor model.safetensors.index.json; Troupe reads base models as "
         "safetensors only",
         folder.string());
  }
  // With experts stored one by one, it has more keys than a config may.
  const SortedJson index = parse_sorted_json(read_file(index_path, kMaxIndexBytes), index_path.string());
  if (!index.contains("weight_map") || !index["weight_map"].is_object())
    refuse("{}: weight_map is missing", index_path.string());
  std::set<std::string> files;
  for (const auto& [tensor, file] : index["weight_map"].items()) {
    if (!file.is_string() || fs::path(file.get<std::string>()).has_parent_path())
      refuse("{}: weight_map: {:.100} must name a file beside the index", index_path.string(), tensor);
    files.insert(file.get<std::string>());
  }
  return files;
}

// Buffers that older files hold and transformers recomputes.
bool is_recomputed(std::string_view key) {
  return key.ends_with(".rotary_emb.inv_freq") || key.ends_with(".attn.bias") ||
         key.ends_with(".attn.masked_bias");
}

}  // namespace

bool has_weight_files(const fs::path& folder) {
  if (!fs::exists(folder / "model.safetensors") && !fs::exists(folder / "model.safetensors.index.json"))
    return false;
  return std::ranges::all_of(weight_files(folder), [&](const std::string& name) {
    return fs::exists(folder / name) && !is_lfs_pointer(MappedFile(folder / name).bytes());
  });
}

TensorFiles::TensorFiles(const fs::path& folder, std::string body, const KeyTest& is_unused)
    : folder_(folder.string()), body_(std::move(body)) {
  for (const std::string& name : weight_files(folder)) open(folder / name, is_unused);
}

TensorView TensorFiles::claim(const std::string& key) {
  if (auto found = floats_.extract(bare(key))) return std::move(found.mapped());
  refuse("{}: tensor {} is {}, where config.json implies BF16, F16 or F32", folder_, key,
         claim_bytes(key).type);
}

TensorView TensorFiles::claim(const std::string& key, const std::vector<int64_t>& shape) {
  TensorView tensor = claim(key);
  if (tensor.shape != shape) {
    refuse("{}: tensor {} has shape {}, but config.json implies {}", folder_, key,
           describe_shape(tensor.shape), describe_shape(shape));
  }
  return tensor;
}

OtherTensor TensorFiles::claim_bytes(const std::string& key, std::optional<size_t> bytes) {
  OtherTensor tensor;
  if (auto other = others_.extract(bare(key))) {
    tensor = std::move(other.mapped());
  } else if (auto floats = floats_.extract(bare(key))) {
    tensor = {"a float type", floats.mapped().shape, floats.mapped().bytes};
  } else {
    refuse("{} lacks tensor {}", folder_, key);
  }
  if (bytes && tensor.bytes.size() != *bytes) {
    refuse("{}: tensor {} has {} bytes, but config.json implies {}", folder_, key, tensor.bytes.size(),
           *bytes);
  }
  return tensor;
}

std::optional<std::string> TensorFiles::first_unclaimed() const {
  if (!floats_.empty()) return floats_.begin()->first;
  if (!others_.empty()) return others_.begin()->first;
  return std::nullopt;
}

void TensorFiles::count_read(size_t bytes) const {
  constexpr size_t kResidentBytes = 8 << 20;
  if ((bytes_read_ += bytes) < kResidentBytes) return;
  bytes_read_ = 0;
  for (const MappedFile& file : files_) file.release_memory();
}

void TensorFiles::open(const fs::path& path, const KeyTest& is_unused) {
  Safetensors content = parse_safetensors(files_.emplace_back(path).bytes(), path.string());
  const auto keep = [&](auto& tensors, auto& kept) {
    for (auto& [key, tensor] : tensors) {
      if (has(key)) refuse("{} holds tensor {} twice", folder_, key);
      if (!is_recomputed(key) && !is_unused(bare(key))) kept[bare(key)] = std::move(tensor);
    }
  };
  keep(content.tensors, floats_);
  keep(content.others, others_);
}

// Without the wrappers that vary with the class that saved it.
std::string TensorFiles::bare(std::string_view key) const {
  for (const std::string_view wrapper : {std::string_view(body_), {"language_model."}, {body_}}) {
    if (key.starts_with(wrapper)) key.remove_prefix(wrapper.size());
  }
  return std::string(key);
}

}  // namespace troupe
