#include "runtime/store/importer.h"

#include <algorithm>

#include "runtime/adapter/check.h"
#include "runtime/adapter/content.h"
#include "runtime/common/error.h"
#include "runtime/source/source.h"
#include "runtime/store/disk.h"

namespace troupe {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxSourceBytes = 4096;
constexpr int kMaxSearchDepth = 1;  // as deep as import_adapter looks for a checkpoint

bool is_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

// Every link that import_adapter might follow must lead to a place within adapter_dirs.
class Confinement {
 public:
  explicit Confinement(const ImporterOptions& options) : options_(options) {}

  // The real folder. A relative path starts at the working folder, or else at one of adapter_dirs.
  fs::path admit(const fs::path& given) const {
    fs::path folder = fs::absolute(given);
    for (const fs::path& dir : options_.adapter_dirs) {
      if (!(is_folder(folder) && allows(folder)) && is_folder(dir / given)) folder = dir / given;
    }
    check(folder, given);
    folder = fs::weakly_canonical(folder);
    check_contents(folder, kMaxSearchDepth);
    return folder;
  }

 private:
  bool allows(const fs::path& path) const {
    std::error_code unresolved;
    // Twice, since ".." behind a missing folder is removed by its spelling and may uncover a link.
    const fs::path real = fs::weakly_canonical(fs::weakly_canonical(path, unresolved), unresolved);
    return !real.empty() && std::ranges::any_of(options_.adapter_dirs, [&](const fs::path& dir) {
      const fs::path root = fs::canonical(dir, unresolved);
      return !unresolved && std::ranges::mismatch(root, real).in1 == root.end();
    });
  }

  void check(const fs::path& path, const fs::path& shown) const {
    if (allows(path)) return;
    fail(ErrorKind::forbidden, "{} lies outside the folders that adapters may be loaded from; see {}",
         shown.string(), options_.adapter_dirs_setting);
  }

  void check_contents(const fs::path& folder, int depth) const {
    for (const auto names : {std::span(&kAdapterConfigFile, 1).subspan(0), adapter_weight_file_names(),
                             adapter_text_file_names()}) {
      for (const std::string_view name : names) check(folder / name, folder / name);
    }
    std::error_code ignored;
    if (depth == 0 || fs::exists(folder / kAdapterConfigFile, ignored)) return;
    for (const auto& entry : fs::directory_iterator(folder, ignored)) {
      if (is_folder(entry)) check_contents(entry, depth - 1);
    }
  }

  const ImporterOptions& options_;
};

Imported checked_import(const fs::path& folder, const std::string& source, const Architecture& base,
                        const std::string& model) {
  const AdapterContent content = import_adapter(folder);
  std::vector<std::string> warnings = check_adapter(content, base, model).warnings;
  return {std::string(content.bytes()), source, std::move(warnings)};
}

}  // namespace

Importer::Importer(Architecture base, ImporterOptions options)
    : base_(std::move(base)), options_(std::move(options)) {}

Imported Importer::import_source(const std::string& source, PathAccess access) const {
  if (source.empty() || source.size() > kMaxSourceBytes || source.find('\0') != std::string::npos) {
    refuse("an adapter's source must be a path or a URL of 1 to {} bytes", kMaxSourceBytes);
  }
  if (is_remote_source(source)) {
    const FetchOptions fetch{.progress = false, .max_bytes = kMaxContentBytes};
    return checked_import(fetch_adapter(source, fetch), source, base_, options_.model);
  }
  const fs::path folder =
      access == PathAccess::anywhere ? fs::absolute(source) : Confinement(options_).admit(source);
  return checked_import(folder, folder.string(), base_, options_.model);
}

Imported Importer::import_files(const std::map<std::string, std::string>& files) const {
  const ScratchFolder folder(options_.scratch);
  for (const auto& [name, bytes] : files) {
    if (name.empty() || name[0] == '.' ||
        name.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
      refuse("'{}' can't name a file of an adapter", name);
    }
    write_durably(folder.path() / name, bytes);
  }
  return checked_import(folder.path(), "upload", base_, options_.model);
}

std::optional<std::string> Importer::find_by_name(const std::string& name) const {
  const fs::path relative(name);
  const auto is_plain = [](const fs::path& part) { return !part.empty() && part.native()[0] != '.'; };
  if (name.empty() || name.find('\0') != std::string::npos || relative.is_absolute() ||
      !std::ranges::all_of(relative, is_plain)) {
    return std::nullopt;
  }
  for (const fs::path& dir : options_.adapter_dirs) {
    if (is_folder(dir / relative)) return (dir / relative).string();
  }
  return std::nullopt;
}

}  // namespace troupe
