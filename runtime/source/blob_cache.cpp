#include "runtime/source/blob_cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>

#include "runtime/common/error.h"
#include "runtime/common/files.h"
#include "runtime/common/sha256.h"
#include "runtime/source/environment.h"
#include "runtime/source/file_lock.h"

namespace troupe::source {
namespace {

namespace fs = std::filesystem;

// One line that is redrawn on a terminal, and a line now and then in a log.
class ProgressLine {
 public:
  ProgressLine(std::string name, uint64_t size, bool wanted)
      : name_(std::move(name)),
        size_(size),
        wanted_(wanted && size >= kSmallFileBytes && !is_switched_on({"HF_HUB_DISABLE_PROGRESS_BARS"})) {}
  ~ProgressLine() {
    if (terminal_ && shown_ != Clock::time_point()) std::fputs("\n", stderr);
  }

  void show(uint64_t done) {
    const auto interval = std::chrono::milliseconds(terminal_ ? 100 : 3000);
    if (!wanted_ || (done < size_ && Clock::now() < shown_ + interval)) return;
    shown_ = Clock::now();
    const std::string line =
        fmt::format("{}Downloading {}: {:3}% of {:.1f} MB{}", terminal_ ? "\r" : "", name_,
                    100 * done / size_, static_cast<double>(size_) / 1e6, terminal_ ? "" : "\n");
    std::fputs(line.c_str(), stderr);
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr uint64_t kSmallFileBytes = 100'000;

  std::string name_;
  uint64_t size_;
  bool wanted_;
  bool terminal_ = isatty(STDERR_FILENO);
  Clock::time_point shown_;
};

bool is_intact(const fs::path& file, const Blob& blob) {
  return file_size(file) == blob.size &&
         (blob.sha256.empty() || sha256_hex(MappedFile(file).bytes()) == blob.sha256);
}

HttpResponse download_blob(const Blob& blob, const fs::path& file, const std::string& name,
                           const FetchOptions& options) {
  const fs::path partial = file.string() + ".incomplete";
  // A second try, since the fault may lie in what an earlier run left.
  for (int attempt = 0; attempt < 2; ++attempt) {
    ProgressLine progress(name, blob.size, options.progress);
    HttpResponse response =
        http_download(blob.request, partial, blob.size, options, [&](uint64_t done) { progress.show(done); });
    if (!response.ok()) return response;
    if (is_intact(partial, blob)) {
      fsync(FileLock(partial).descriptor());
      fs::rename(partial, file);
      return response;
    }
    fs::remove(partial);
  }
  fail(ErrorKind::unavailable, "the download of {} doesn't match its checksum", name);
}

}  // namespace

Reference BlobCache::reference(const std::string& name) const {
  const fs::path file = folder_ / "refs" / name;
  std::error_code unreadable;
  const std::string text = is_regular_file(file, unreadable) ? read_file(file, 4096) : "";
  const size_t line_end = std::min(text.find('\n'), text.size());
  const std::string_view snapshot = trimmed({text.data(), line_end});
  if (snapshot.find_first_not_of("0123456789abcdef") != std::string_view::npos) return {};
  return {std::string(snapshot), std::string(trimmed(text.substr(line_end)))};
}

void BlobCache::set_reference(const std::string& name, const Reference& target) const {
  if (reference(name).snapshot == target.snapshot) return;
  const fs::path file = folder_ / "refs" / name;
  const fs::path temporary = fmt::format("{}.{}.tmp", file.string(), gettid());
  create_directories(file.parent_path());
  if (std::ofstream(temporary) << target.snapshot << (target.source.empty() ? "" : "\n") << target.source
                               << std::flush)
    fs::rename(temporary, file);
}

HttpResponse BlobCache::place(const Blob& blob, const fs::path& link, const FetchOptions& options) const {
  const fs::path file = folder_ / "blobs" / blob.name;
  for (const fs::path& folder : {locks_, file.parent_path(), link.parent_path()}) create_directories(folder);
  FileLock lock(locks_ / (blob.name + ".lock"));
  lock.take(FileLock::exclusive, options);
  if (!exists(file)) {
    HttpResponse response = download_blob(blob, file, link.filename(), options);
    if (!response.ok()) return response;
  }
  utimensat(AT_FDCWD, file.c_str(), nullptr, 0);  // its last use, for pruning
  if (!exists(link)) {
    fs::remove(link);  // one whose blob is gone
    create_symlink(file.lexically_relative(link.parent_path()), link);
  }
  return {.status = 200};
}

}  // namespace troupe::source
