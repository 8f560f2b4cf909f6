#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <optional>

#include "runtime/adapter/content.h"
#include "runtime/adapter/lora_config.h"
#include "runtime/adapter/torch_file.h"
#include "runtime/common/error.h"
#include "runtime/common/files.h"
#include "runtime/common/json.h"

namespace troupe {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kWeightFiles[] = {"adapter_model.safetensors", "adapter_model.bin"};

// A dangling link counts, so that reading it reports the cause.
bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

std::optional<uint64_t> checkpoint_step(std::string_view name) {
  constexpr std::string_view kPrefix = "checkpoint-";
  if (!name.starts_with(kPrefix)) return std::nullopt;
  uint64_t step = 0;
  const auto [end, error] = std::from_chars(name.begin() + kPrefix.size(), name.end(), step);
  return error == std::errc{} && end == name.end() ? std::optional(step) : std::nullopt;
}

fs::path find_adapter_folder(const fs::path& folder) {
  std::error_code error;
  if (!fs::exists(folder, error)) fail(ErrorKind::not_found, "there is no folder {}", folder.string());
  if (!fs::is_directory(folder, error)) {
    refuse("{} is a file; give the folder that holds {}", folder.string(), kAdapterConfigFile);
  }
  if (is_present(folder / kAdapterConfigFile)) return folder;

  std::vector<std::string> found;
  for (const auto& entry : fs::directory_iterator(folder, error)) {
    // A link could lead out of the folders that adapters may be loaded from.
    if (!entry.is_symlink() && is_present(entry.path() / kAdapterConfigFile)) {
      found.push_back(entry.path().filename());
    }
  }
  if (error) refuse("cannot read {}: {}", folder.string(), error.message());
  if (found.empty()) {
    refuse("{} has no {}; give the folder that PEFT's save_pretrained wrote", folder.string(),
           kAdapterConfigFile);
  }
  if (found.size() == 1 || std::ranges::all_of(found, [](auto& name) { return !!checkpoint_step(name); })) {
    return folder / std::ranges::max(found, {}, checkpoint_step);
  }
  std::ranges::sort(found);
  refuse("{} holds several adapters; give one of its subfolders: {:.500}", folder.string(),
         fmt::to_string(fmt::join(found, ", ")));
}

fs::path find_weight_file(const fs::path& folder) {
  for (const std::string_view name : kWeightFiles) {
    if (is_present(folder / name)) return folder / name;
  }
  if (is_present(folder / "adapter_model.pt")) {
    refuse("{} has only adapter_model.pt, which is in torchtune's own layout; export it in PEFT's format",
           folder.string());
  }
  refuse("{} has no {}", folder.string(), fmt::join(kWeightFiles, " or "));
}

}  // namespace

std::span<const std::string_view> adapter_weight_file_names() { return kWeightFiles; }

AdapterContent import_adapter(const fs::path& source) {
  const fs::path folder = find_adapter_folder(source);
  // Written anew, so that line ends and spacing have no part in the hash.
  const std::string config = read_json_object(folder / kAdapterConfigFile).dump();
  parse_lora_config(config);  // another method is better refused by its name than by its files

  NamedFiles text_files;
  for (const std::string_view name : adapter_text_file_names()) {
    // A named adapter is saved in a subfolder, and its tokenizer above that.
    for (const fs::path& place : {folder, source}) {
      if (!is_present(place / name)) continue;
      text_files.emplace(name, read_file(place / name, kMaxAdapterTextBytes));
      break;
    }
  }

  const fs::path path = find_weight_file(folder);
  const std::string what = path.string();
  const MappedFile file(path);
  if (file.bytes().size() > kMaxContentBytes) {
    refuse("{} has {} bytes; the limit is {}", what, file.bytes().size(), kMaxContentBytes);
  }
  refuse_lfs_pointer(file.bytes(), what);
  if (path.extension() == ".bin") return {config, read_torch_file(file.bytes(), what).tensors, text_files};

  const Safetensors weights = parse_safetensors(file.bytes(), what);
  for (const auto& [key, other] : weights.others) {
    refuse("{}: tensor {:.300} has type {:.20}; save the adapter in fp32, fp16 or bf16", what, key,
           other.type);
  }
  return {config, weights.tensors, text_files};
}

}  // namespace troupe
