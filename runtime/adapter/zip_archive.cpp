#include "runtime/adapter/zip_archive.h"

#include <zip.h>

#include <algorithm>

#include "runtime/common/error.h"

namespace troupe {
namespace {

constexpr size_t kMaxDirectoryBytes = 1 << 20;  // some 10,000 entries

// The file as libzip sees it. The library sets no limits of its own, so what it may read is rationed.
struct RationedFile {
  std::string_view bytes;
  size_t ration = kMaxDirectoryBytes;
  size_t position = 0;
  bool exhausted = false;
  zip_error_t error{};

  zip_int64_t serve(void* data, zip_uint64_t length, zip_source_cmd_t command) {
    switch (command) {
      case ZIP_SOURCE_READ: {
        const size_t count = bytes.copy(static_cast<char*>(data), length, position);
        exhausted = exhausted || count > ration;
        if (exhausted) return -1;
        ration -= count;
        position += count;
        return count;
      }
      case ZIP_SOURCE_SEEK: {
        const zip_int64_t target =
            zip_source_seek_compute_offset(position, bytes.size(), data, length, &error);
        if (target < 0) return -1;
        position = target;
        return 0;
      }
      case ZIP_SOURCE_TELL:
        return position;
      case ZIP_SOURCE_STAT:
        static_cast<zip_stat_t*>(data)->size = bytes.size();
        static_cast<zip_stat_t*>(data)->valid |= ZIP_STAT_SIZE;
        return sizeof(zip_stat_t);
      case ZIP_SOURCE_ERROR:
        return zip_error_to_data(&error, data, length);
      case ZIP_SOURCE_SUPPORTS:
        return ZIP_SOURCE_SUPPORTS_SEEKABLE;
      default:
        return 0;
    }
  }
};

// libzip allocates a whole directory for each end mark that it finds. A real file has one, and its tensors
// may hold a few more by chance.
bool has_few_end_marks(std::string_view file) {
  constexpr std::string_view kEndMark = "PK\5\6";
  constexpr size_t kSearchedBytes = 66'000;
  const std::string_view tail = file.substr(file.size() - std::min(file.size(), kSearchedBytes));
  int marks = 0;
  for (size_t at = 0; (at = tail.find(kEndMark, at)) != tail.npos; ++at) ++marks;
  return marks <= 4;
}

}  // namespace

struct ZipArchive::State {
  std::string_view what;
  RationedFile file;
  std::unique_ptr<zip_t, decltype(&zip_discard)> zip{nullptr, zip_discard};
};

ZipArchive::ZipArchive(std::string_view file, std::string_view what) : state_(new State{what, {file}}) {
  if (!has_few_end_marks(file)) refuse("{} is damaged: it has several directories", what);
  const auto serve = [](void* rationed, void* data, zip_uint64_t length, zip_source_cmd_t command) {
    return static_cast<RationedFile*>(rationed)->serve(data, length, command);
  };
  zip_source_t* source = zip_source_function_create(serve, &state_->file, nullptr);
  state_->zip.reset(source ? zip_open_from_source(source, ZIP_RDONLY, nullptr) : nullptr);
  if (!state_->zip) zip_source_free(source);
  if (state_->file.exhausted) {
    refuse("{} has a directory of over {} MiB; save the adapter as safetensors", what,
           kMaxDirectoryBytes >> 20);
  }
  if (!state_->zip || !zip_get_name(state_->zip.get(), 0, 0))
    refuse("{} is truncated, or is not a PyTorch file; copy or save it again", what);
  state_->file.ration += file.size();
}

ZipArchive::~ZipArchive() = default;

std::string ZipArchive::first_name() const { return zip_get_name(state_->zip.get(), 0, 0); }

bool ZipArchive::has(const std::string& name) const {
  return zip_name_locate(state_->zip.get(), name.c_str(), 0) >= 0;
}

size_t ZipArchive::size_of(const std::string& name) const {
  zip_stat_t status;
  if (zip_stat(state_->zip.get(), name.c_str(), 0, &status) != 0)
    refuse("{} lacks its entry {:?}", state_->what, name.substr(0, 100));
  return status.size;
}

std::string ZipArchive::read(const std::string& name) {
  std::string bytes(size_of(name), '\0');
  const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> entry(
      zip_fopen(state_->zip.get(), name.c_str(), 0), zip_fclose);
  if (!entry || zip_fread(entry.get(), bytes.data(), bytes.size()) != std::ssize(bytes)) {
    refuse("{} is damaged: its entry {:?} can't be read; copy or save it again", state_->what,
           name.substr(0, 100));
  }
  return bytes;
}

}  // namespace troupe
