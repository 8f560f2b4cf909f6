#include "runtime/adapter/saved_files.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "runtime/adapter/content.h"
#include "runtime/common/error.h"
#include "runtime/common/printable.h"

namespace troupe {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kWeightFiles[] = {"adapter_model.safetensors", "adapter_model.bin"};

// A dangling link counts, so that reading it reports the cause.
bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

// Empty if the adapter is in the folder itself.
fs::path find_adapter_subfolder(const fs::path& folder) {
  std::error_code error;
  if (!fs::exists(folder, error)) fail(ErrorKind::not_found, "there is no folder {}", folder.string());
  if (!fs::is_directory(folder, error)) {
    refuse("{} is a file; give the folder that holds {}", folder.string(), kAdapterConfigFile);
  }
  if (is_present(folder / kAdapterConfigFile)) return {};

  std::vector<std::string> found;
  for (const auto& entry : fs::directory_iterator(folder, error)) {
    // A link either leads out of the folder, or repeats a checkpoint.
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
    return std::ranges::max(found, {}, checkpoint_step);
  }
  std::ranges::sort(found);
  refuse("{} holds several adapters; give one of its subfolders: {}", folder.string(),
         printable(fmt::to_string(fmt::join(found, ", "))));
}

std::string subfolder_warning(const std::string& name) {
  return fmt::format("it was taken from {}, the folder's {}", printable(name),
                     checkpoint_step(name) ? "last checkpoint" : "only adapter");
}

}  // namespace

std::optional<uint64_t> checkpoint_step(std::string_view name) {
  constexpr std::string_view kPrefix = "checkpoint-";
  if (!name.starts_with(kPrefix)) return std::nullopt;
  uint64_t step = 0;
  const auto [end, error] = std::from_chars(name.begin() + kPrefix.size(), name.end(), step);
  return error == std::errc{} && end == name.end() ? std::optional(step) : std::nullopt;
}

SavedFiles::SavedFiles(fs::path folder)
    : folder_(std::move(folder)), subfolder_(find_adapter_subfolder(folder_)) {}

fs::path SavedFiles::config() const { return subfolder_ / kAdapterConfigFile; }

fs::path SavedFiles::weights() const {
  for (const std::string_view name : kWeightFiles) {
    if (is_present(folder_ / subfolder_ / name)) return subfolder_ / name;
  }
  return {};
}

void SavedFiles::refuse_missing_weights() const {
  const fs::path folder = subfolder_.empty() ? folder_ : folder_ / subfolder_;
  if (is_present(folder / "adapter_model.pt")) {
    refuse("{} has only adapter_model.pt, which is in torchtune's own layout; export it in PEFT's format",
           folder.string());
  }
  refuse("{} has no {}", folder.string(), fmt::join(kWeightFiles, " or "));
}

std::map<std::string, fs::path> SavedFiles::text() const {
  std::map<std::string, fs::path> files;
  for (const std::string_view name : adapter_text_file_names()) {
    // PEFT saves a named adapter in a subfolder, and its tokenizer above that.
    const fs::path file = is_present(folder_ / subfolder_ / name) ? subfolder_ / name : name;
    if (is_present(folder_ / file)) files.emplace(name, file);
  }
  return files;
}

std::optional<std::string> SavedFiles::warning() const {
  return subfolder_.empty() ? std::nullopt : std::optional(subfolder_warning(subfolder_));
}

std::optional<std::string> checkpoint_warning(std::string_view source, const fs::path& folder) {
  const std::string name = folder.filename();
  if (!checkpoint_step(name) || source.find("/" + name) != source.npos) return std::nullopt;
  return subfolder_warning(name);
}

}  // namespace troupe
