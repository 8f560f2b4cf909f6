#include "runtime/adapter/import.h"

#include <algorithm>
#include <utility>

#include "runtime/adapter/lora_config.h"
#include "runtime/adapter/saved_files.h"
#include "runtime/adapter/torch_file.h"
#include "runtime/common/error.h"
#include "runtime/common/files.h"
#include "runtime/common/json.h"

namespace troupe {
namespace {

namespace fs = std::filesystem;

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
  // A dangling link gets the same answer. Otherwise the answer would tell which files exist elsewhere.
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

NamedFiles read_adapter_text(const AdapterFolder& folder, const SavedFiles& saved) {
  NamedFiles files;
  size_t room = kMaxAdapterTextBytes;
  for (const auto& [name, file] : saved.text())
    room -= files.emplace(name, read_adapter_file(folder, file, room)).first->second.size();
  return files;
}

}  // namespace

AdapterFolder::AdapterFolder(fs::path given) : path(std::move(given)) {
  std::error_code unresolved;
  // Twice, since the first pass only drops "missing/.." as text, and does not resolve a link that follows it.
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
  const fs::path file = SavedFiles(folder).weights();
  std::error_code unreadable;  // which the import reports
  const size_t bytes = fs::file_size(folder / file, unreadable);
  return unreadable ? 0 : file.extension() == ".bin" ? bytes * kMaxExpansion : bytes;
}

AdapterContent import_adapter(const fs::path& folder, size_t max_bytes) {
  return import_adapter(AdapterFolder(folder), max_bytes);
}

AdapterContent import_adapter(const AdapterFolder& source, size_t max_bytes) {
  const fs::path& folder = source.path;
  const SavedFiles saved(folder);
  const fs::path config_file = saved.config();
  // Written anew, so that line ends and spacing have no part in the hash.
  const std::string config =
      parse_json(read_adapter_file(source, config_file, kMaxConfigBytes), (folder / config_file).string())
          .dump();
  parse_lora_config(config);  // first, so that another PEFT method is refused by its name
  const NamedFiles text_files = read_adapter_text(source, saved);

  const fs::path weight_file = saved.weights();
  if (weight_file.empty()) saved.refuse_missing_weights();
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
