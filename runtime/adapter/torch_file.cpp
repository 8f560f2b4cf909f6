#include "runtime/adapter/torch_file.h"

#include <algorithm>
#include <cstring>

#include "runtime/adapter/pickle.h"
#include "runtime/adapter/zip_archive.h"
#include "runtime/common/error.h"

namespace troupe {
namespace {

bool is_row_major(const PickledTensor& view) {
  int64_t stride = 1;
  for (size_t axis = view.shape.size(); axis-- > 0; stride *= view.shape[axis]) {
    if (view.shape[axis] > 1 && view.strides[axis] != stride) return false;
  }
  return true;
}

std::string gather(const PickledTensor& view, std::string_view storage, size_t count) {
  const size_t width = dtype_bytes(view.type);
  std::string bytes(count * width, '\0');
  for (size_t element = 0; element < count; ++element) {
    size_t from = view.offset;
    for (size_t axis = view.shape.size(), rest = element; axis-- > 0; rest /= view.shape[axis]) {
      from += rest % view.shape[axis] * view.strides[axis];
    }
    std::memcpy(&bytes[element * width], &storage[from * width], width);
  }
  return bytes;
}

class TorchReader {
 public:
  TorchReader(std::string_view file, std::string_view what, size_t max_bytes)
      : what_(what), limit_(std::min(kMaxExpansion * file.size(), max_bytes)), archive_(file, what) {
    const std::string first = archive_.first_name();
    root_ = first.substr(0, first.find('/')) + "/";
  }

  TorchFile read() && {
    if (archive_.has(root_ + "byteorder") && entry("byteorder") != "little") {
      refuse("{} was saved on a big-endian machine; save the adapter as safetensors", what_);
    }
    for (const auto& [key, view] : read_pickled_tensors(entry("data.pkl"), what_)) {
      result_.tensors[key] = {view.type, view.shape, elements_of(key, view)};
    }
    return std::move(result_);
  }

 private:
  std::string_view entry(const std::string& name) {
    const auto [found, is_new] = entries_.try_emplace(name);
    if (is_new) {
      count_unpacked(entry_bytes_, archive_.size_of(root_ + name));
      found->second = result_.buffers.emplace_back(archive_.read(root_ + name));
    }
    return found->second;
  }

  // The view's elements, in row-major order.
  std::string_view elements_of(const std::string& key, const PickledTensor& view) {
    if (std::ranges::count(view.shape, 0)) return {};
    const std::string_view storage = entry("data/" + view.storage);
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
    const auto elements = static_cast<size_t>(count);
    count_unpacked(tensor_bytes_, elements * width);
    if (is_row_major(view)) return storage.substr(view.offset * width, elements * width);
    return result_.buffers.emplace_back(gather(view, storage, elements));
  }

  void count_unpacked(size_t& total, size_t bytes) const {
    if (bytes > limit_ - total) {
      refuse("{} unpacks to more than the {} bytes that it may; save the adapter as safetensors", what_,
             limit_);
    }
    total += bytes;
  }

  std::string_view what_;
  size_t limit_;  // for the entries, and again for the tensors
  size_t entry_bytes_ = 0;
  size_t tensor_bytes_ = 0;
  ZipArchive archive_;
  std::string root_;
  std::map<std::string, std::string_view> entries_;
  TorchFile result_;
};

}  // namespace

TorchFile read_torch_file(std::string_view file, std::string_view what, size_t max_bytes) {
  if (file.starts_with("\x80")) {
    refuse("{} is in the format of PyTorch before 1.6; save the adapter again as safetensors", what);
  }
  return TorchReader(file, what, max_bytes).read();
}

}  // namespace troupe
