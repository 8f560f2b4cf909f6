#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <optional>
#include <utility>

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

std::string_view find_weight_file(const fs::path& folder) {
  for (const std::string_view name : kWeightFiles) {
    if (is_present(folder / name)) return name;
  }
  if (is_present(folder / "adapter_model.pt")) {
    refuse("{} has only adapter_model.pt, which is in torchtune's own layout; export it in PEFT's format",
           folder.string());
  }
  refuse("{} has no {}", folder.string(), fmt::join(kWeightFiles, " or "));
}

// A hub cache has REPO/snapshots/COMMIT/FILE link to a blob of REPO or of the whole cache.
std::vector<fs::path> places_for_links(const fs::path& real_folder) {
  std::vector<fs::path> places = {real_folder};
  for (fs::path above = real_folder; above.has_relative_path(); above = above.parent_path()) {
    if (above.filename() != "snapshots") continue;
    places.push_back(above.parent_path() / "blobs");
    places.push_back(above.parent_path().parent_path() / "blobs");
  }
  return places;
}

void read_within(const AdapterFolder& folder, const fs::path& name, size_t max_bytes,
                 const PieceReader& take) {
  const fs::path file = folder.path / name;
  if (std::error_code cause; !fs::exists(fs::symlink_status(file, cause))) fail_to_read(file, cause.value());
  std::error_code unresolved;
  const fs::path real = fs::canonical(file, unresolved);
  const auto holds_it = [&](const fs::path& place) { return lies_in(real, place); };
  // A dangling link gets the same answer, which would otherwise tell what exists elsewhere.
  if (std::ranges::none_of(places_for_links(folder.real), holds_it)) {
    fail(ErrorKind::forbidden, "{} is a link to no file in the adapter's folder; put the file itself there",
         file.string());
  }
  read_resolved_file(file, real, max_bytes, take);
}

SharedBytes read_weights(const AdapterFolder& folder, const fs::path& name, size_t max_bytes) {
  if (folder.is_private && fs::file_size(folder.path / name) <= max_bytes)
    return share_file(folder.path / name);
  // A copy, since a trainer that saves over a mapped file would end this process.
  Spool copy;
  read_within(folder, name, max_bytes, [&](std::string_view piece) { copy.append(piece); });
  return copy.take();
}

NamedFiles read_adapter_text(const AdapterFolder& folder, const fs::path& subfolder) {
  NamedFiles files;
  size_t room = kMaxAdapterTextBytes;
  for (const std::string_view name : adapter_text_file_names()) {
    // A named adapter is saved in a subfolder, and its tokenizer above that.
    const fs::path file = is_present(folder.path / subfolder / name) ? subfolder / name : name;
    if (!is_present(folder.path / file)) continue;
    room -= files.emplace(name, read_adapter_file(folder, file, room)).first->second.size();
  }
  return files;
}

}  // namespace

std::span<const std::string_view> adapter_weight_file_names() { return kWeightFiles; }

AdapterFolder::AdapterFolder(fs::path given) : path(std::move(given)) {
  std::error_code unresolved;
  // Twice, since ".." behind a missing folder is removed by its spelling and may uncover a link.
  real = fs::weakly_canonical(fs::weakly_canonical(fs::absolute(path, unresolved), unresolved), unresolved);
}

std::string read_adapter_file(const AdapterFolder& folder, const fs::path& name, size_t max_bytes) {
  std::string content;
  std::error_code unreadable;  // which the read reports
  const size_t size = fs::file_size(folder.path / name, unreadable);
  content.reserve(size <= max_bytes && !unreadable ? size : 0);
  read_within(folder, name, max_bytes, [&](std::string_view piece) { content += piece; });
  return content;
}

size_t weight_bytes_at_most(const fs::path& folder) {
  const fs::path subfolder = find_adapter_subfolder(folder);
  std::error_code absent;  // which the import reports
  const size_t plain = fs::file_size(folder / subfolder / kWeightFiles[0], absent);
  if (!absent) return plain;
  const size_t archive = fs::file_size(folder / subfolder / kWeightFiles[1], absent);
  return absent ? 0 : archive * kMaxExpansion;
}

AdapterContent import_adapter(const fs::path& folder, size_t max_bytes) {
  return import_adapter(AdapterFolder(folder), max_bytes);
}

AdapterContent import_adapter(const AdapterFolder& source, size_t max_bytes) {
  const fs::path& folder = source.path;
  const fs::path subfolder = find_adapter_subfolder(folder);
  const fs::path config_file = subfolder / kAdapterConfigFile;
  // Written anew, so that line ends and spacing have no part in the hash.
  const std::string config =
      parse_json(read_adapter_file(source, config_file, kMaxConfigBytes), (folder / config_file).string())
          .dump();
  parse_lora_config(config);  // another method is better refused by its name than by its files
  const NamedFiles text_files = read_adapter_text(source, subfolder);

  const fs::path weight_file = subfolder / find_weight_file(subfolder.empty() ? folder : folder / subfolder);
  const std::string what = (folder / weight_file).string();
  SharedBytes file = read_weights(source, weight_file, max_bytes);
  refuse_lfs_pointer(file.view, what);
  if (weight_file.extension() == ".bin") {
    const TorchFile weights = read_torch_file(std::exchange(file, {}).view, what, max_bytes);
    return {config, weights.tensors, text_files};
  }
  const Safetensors weights = parse_safetensors(file.view, what);
  for (const auto& [key, other] : weights.others) {
    refuse("{}: tensor {} has type {}; save the adapter in fp32, fp16 or bf16", what, key, other.type);
  }
  return {config, weights.tensors, text_files};
}

}  // namespace troupe
