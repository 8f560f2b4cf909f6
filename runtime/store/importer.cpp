#include "runtime/store/importer.h"

#include <algorithm>

#include "kernels/cpu/host_limits.h"
#include "runtime/adapter/check.h"
#include "runtime/adapter/content.h"
#include "runtime/adapter/saved_files.h"
#include "runtime/common/error.h"
#include "runtime/common/files.h"
#include "runtime/source/source.h"
#include "runtime/store/disk.h"

namespace troupe {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxSourceBytes = 4096;

bool is_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

bool lies_within(const AdapterFolder& folder, const std::vector<fs::path>& dirs) {
  return std::ranges::any_of(dirs, [&](const fs::path& dir) {
    std::error_code unresolved;
    return lies_in(folder.real, fs::canonical(dir, unresolved));
  });
}

// A relative path starts at the working folder, or else at one of adapter_dirs.
AdapterFolder find_folder(const fs::path& given, const std::vector<fs::path>& dirs) {
  AdapterFolder folder(given);
  for (const fs::path& dir : dirs) {
    if (!(is_folder(folder.path) && lies_within(folder, dirs)) && is_folder(dir / given))
      folder = AdapterFolder(dir / given);
  }
  return folder;
}

AdapterFolder confine(const fs::path& given, const std::vector<fs::path>& dirs, const std::string& setting) {
  AdapterFolder folder = find_folder(given, dirs);
  if (!lies_within(folder, dirs)) {
    fail(ErrorKind::forbidden, "{} lies outside the folders that adapters may be loaded from; see {}",
         given.string(), setting);
  }
  folder.path = folder.real;
  return folder;
}

std::vector<std::string> spellings_of_folder(const fs::path& real, const std::vector<fs::path>& dirs) {
  std::vector<std::string> spellings = {real};
  for (const fs::path& dir : dirs) {
    std::error_code unresolved;
    const fs::path real_dir = fs::canonical(dir, unresolved);
    if (!lies_in(real, real_dir)) continue;
    const fs::path within = real.lexically_relative(real_dir);
    spellings.insert(spellings.end(), {within, dir / within});
  }
  return spellings;
}

// `url` is one of readings_of(source). `source` itself counts only with its scheme, since
// hf://models/org/repo would otherwise match a pattern such as models/*.
std::vector<std::string> spellings_of_url(const std::string& source, const std::string& url) {
  constexpr std::string_view kHub = "hf://";
  if (!url.starts_with(kHub)) return {url};
  const std::string id = url.substr(kHub.size());
  const std::string repository = id.substr(0, id.find('@'));
  return {source, url, id, repository, std::string(kHub) + repository};
}

void require_access(const SourceAccess& access, const std::string& source,
                    const std::vector<std::string>& spellings) {
  if (!access.admits || std::ranges::any_of(spellings, access.admits)) return;
  throw Error(
      ErrorKind::forbidden,
      fmt::format("this tenant may not import {}; upload its files, or add it to the tenant's sources",
                  source),
      "source");
}

// An upload's files come without their folders, but additional_chat_templates/tool_use.jinja needs its own.
fs::path place_of_upload(const std::string& name) {
  for (fs::path known : adapter_text_file_names()) {
    if (name == known.native() || name == known.filename().native()) return known;
  }
  if (name.empty() || name[0] == '.' || name.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
    refuse("'{}' can't name a file of an adapter", name);
  }
  return name;
}

}  // namespace

size_t largest_importable_bytes() {
  return std::min(kMaxContentBytes, kernels::cpu::usable_memory().total_bytes / 4);
}

Importer::Importer(Architecture base, ImporterOptions options)
    : base_(std::move(base)), options_(std::move(options)) {}

Imported Importer::import_source(const std::string& source, const SourceAccess& access) const {
  if (source.empty() || source.size() > kMaxSourceBytes || source.find('\0') != std::string::npos) {
    refuse("an adapter's source must be a path or a URL of 1 to {} bytes", kMaxSourceBytes);
  }
  if (is_remote_source(source)) {
    FetchOptions fetch{.progress = false, .max_bytes = options_.max_bytes};
    fetch.admits = [&](const std::string& reading) {
      return !access.admits || std::ranges::any_of(spellings_of_url(source, reading), access.admits);
    };
    if (std::ranges::none_of(readings_of(source), fetch.admits)) require_access(access, source, {});
    // A client is told of a rate limit at once, since waiting would hold a thread that other tenants need.
    if (access.confined) fetch.max_wait = std::chrono::seconds(5);
    const AdapterFolder fetched(fetch_adapter(source, fetch));
    Imported imported = import_folder(fetched, source);
    if (auto warning = checkpoint_warning(source, fetched.path))
      imported.warnings.push_back(std::move(*warning));
    return imported;
  }
  const std::vector<fs::path> dirs = adapter_dirs();
  // A tenant gets the same refusal for a missing folder as for another tenant's. Otherwise it could find out
  // which folders exist.
  if (access.confined && !lies_within(find_folder(source, dirs), dirs)) require_access(access, source, {});
  const AdapterFolder folder = access.confined ? confine(source, dirs, options_.adapter_dirs_setting)
                                               : AdapterFolder(fs::absolute(source));
  require_access(access, source, spellings_of_folder(folder.real, dirs));
  return import_folder(folder, folder.path.string());
}

Imported Importer::import_files(std::map<std::string, SharedBytes> files) const {
  const ScratchFolder folder(options_.scratch);
  // Each file's spool is freed as soon as it is copied, to save room on the disk.
  for (; !files.empty(); files.erase(files.begin())) {
    const auto& [name, bytes] = *files.begin();
    const fs::path file = folder.path() / place_of_upload(name);
    create_directories(file.parent_path());
    write_scratch_file(file, bytes.view);
  }
  AdapterFolder written(folder.path());
  written.is_private = true;
  return import_folder(written, "upload");
}

std::optional<std::string> Importer::find_by_name(const std::string& name) const {
  const fs::path relative(name);
  const auto is_plain = [](const fs::path& part) { return !part.empty() && part.native()[0] != '.'; };
  if (name.empty() || name.find('\0') != std::string::npos || relative.is_absolute() ||
      !std::ranges::all_of(relative, is_plain)) {
    return std::nullopt;
  }
  for (const fs::path& dir : adapter_dirs()) {
    if (is_folder(dir / relative)) return (dir / relative).string();
  }
  return std::nullopt;
}

void Importer::set_adapter_dirs(std::vector<fs::path> dirs) {
  const std::lock_guard lock(dirs_mutex_);
  options_.adapter_dirs = std::move(dirs);
}

std::vector<fs::path> Importer::adapter_dirs() const {
  const std::lock_guard lock(dirs_mutex_);
  return options_.adapter_dirs;
}

ImportTurn Importer::begin_blend(size_t bytes_of_parts) const {
  // A blend is in fp32, whatever its parts are in.
  if (bytes_of_parts > options_.max_bytes / 2) {
    refuse("the parts of the blend have {} bytes together; the limit is {}", bytes_of_parts,
           options_.max_bytes / 2);
  }
  return turn_for(2 * bytes_of_parts);
}

ImportTurn Importer::turn_for(size_t bytes) const {
  return bytes > options_.max_bytes / 8 ? ImportTurn(large_import_) : ImportTurn();
}

Imported Importer::import_folder(const AdapterFolder& folder, const std::string& source) const {
  ImportTurn turn = turn_for(weight_bytes_at_most(folder.path));
  const AdapterContent content = import_adapter(folder, options_.max_bytes);
  std::vector<std::string> warnings = check_adapter(content, base_, options_.model).warnings;
  if (auto warning = SavedFiles(folder.path).warning()) warnings.push_back(std::move(*warning));
  return {content, source, std::move(warnings), std::move(turn)};
}

}  // namespace troupe
