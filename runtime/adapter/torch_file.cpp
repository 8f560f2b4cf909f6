#include "runtime/adapter/torch_file.h"

#include <zip.h>

#include <algorithm>
#include <cstring>

#include "runtime/adapter/pickle.h"
#include "runtime/common/error.h"

namespace troupe {
namespace {

// Tensors may share a storage, as the six copies of a tied table do. Far beyond that lies a zip bomb.
constexpr size_t kMaxExpansion = 16;

class TorchArchive {
 public:
  TorchArchive(std::string_view file, std::string_view what)
      : what_(what), allowance_(std::min(kMaxExpansion * file.size(), 2 * kMaxContentBytes)) {
    if (file.starts_with("\x80")) {
      refuse("{} is in the format of PyTorch before 1.6; save the adapter again as safetensors", what);
    }
    zip_source_t* source = zip_source_buffer_create(file.data(), file.size(), 0, nullptr);
    zip_.reset(source ? zip_open_from_source(source, ZIP_RDONLY, nullptr) : nullptr);
    if (!zip_) zip_source_free(source);
    const char* first = zip_ ? zip_get_name(zip_.get(), 0, 0) : nullptr;
    if (!first) refuse("{} is truncated, or is not a PyTorch file; copy or save it again", what);
    root_ = std::string(first, std::strcspn(first, "/")) + "/";
  }

  bool has(const std::string& name) const {
    return zip_name_locate(zip_.get(), (root_ + name).c_str(), 0) >= 0;
  }

  const std::string& entry(const std::string& name) {
    if (const auto found = entries_.find(name); found != entries_.end()) return found->second;
    zip_stat_t status;
    if (zip_stat(zip_.get(), (root_ + name).c_str(), 0, &status) != 0) refuse("{} lacks its {}", what_, name);
    std::string bytes = allocate(status.size);
    const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> file(
        zip_fopen_index(zip_.get(), status.index, 0), zip_fclose);
    if (!file || zip_fread(file.get(), bytes.data(), bytes.size()) != std::ssize(bytes)) {
      refuse("{} is damaged: its {} can't be read; copy or save it again", what_, name);
    }
    return entries_[name] = std::move(bytes);
  }

  // The view's elements in row-major order.
  std::string gather(const std::string& key, const PickledTensor& view) {
    if (std::ranges::count(view.shape, 0)) return {};
    const std::string& storage = entry("data/" + view.storage);
    const size_t width = dtype_bytes(view.type);
    // In floating point, which can't overflow and is exact at any size that passes.
    double count = 1;
    double last = view.offset;
    for (size_t axis = 0; axis < view.shape.size(); ++axis) {
      count *= view.shape[axis];
      last += static_cast<double>(view.shape[axis] - 1) * view.strides[axis];
    }
    if (std::max(count, last + 1) * width > storage.size()) {
      refuse("{} is damaged: tensor {} is larger than its storage", what_, key);
    }
    std::string bytes = allocate(static_cast<size_t>(count) * width);
    const size_t run = !view.shape.empty() && view.strides.back() == 1 ? view.shape.back() : 1;
    for (size_t element = 0; element * width < bytes.size(); element += run) {
      size_t from = view.offset;
      for (size_t axis = view.shape.size(), rest = element; axis-- > 0; rest /= view.shape[axis]) {
        from += rest % view.shape[axis] * view.strides[axis];
      }
      std::memcpy(&bytes[element * width], &storage[from * width], run * width);
    }
    return bytes;
  }

 private:
  std::string allocate(size_t size) {
    if (size > allowance_) {
      refuse("{} unpacks to over {} times its size; save the adapter as safetensors", what_, kMaxExpansion);
    }
    allowance_ -= size;
    return std::string(size, '\0');
  }

  std::string_view what_;
  size_t allowance_;
  std::unique_ptr<zip_t, decltype(&zip_discard)> zip_{nullptr, zip_discard};
  std::string root_;
  std::map<std::string, std::string> entries_;
};

}  // namespace

TorchFile read_torch_file(std::string_view file, std::string_view what) {
  TorchArchive archive(file, what);
  if (archive.has("byteorder") && archive.entry("byteorder") != "little") {
    refuse("{} was saved on a big-endian machine; save the adapter as safetensors", what);
  }
  TorchFile result;
  for (const auto& [key, view] : read_pickled_tensors(archive.entry("data.pkl"), what)) {
    result.tensors[key] = {view.type, view.shape, result.buffers.emplace_back(archive.gather(key, view))};
  }
  return result;
}

}  // namespace troupe
