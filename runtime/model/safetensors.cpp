#include "runtime/model/safetensors.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "runtime/common/error.h"
#include "runtime/common/files.h"
#include "runtime/common/json.h"

namespace troupe {
namespace {

constexpr size_t kLengthBytes = 8;
constexpr size_t kMaxHeaderBytes = 100'000'000;  // the format's own limit
constexpr size_t kMaxTypeNameBytes = 20;
constexpr std::array<std::string_view, 3> kTypeNames = {"F32", "F16", "BF16"};

struct HeaderEntry {
  std::string type;
  std::vector<int64_t> shape;
  size_t begin = 0;
  size_t end = 0;
};

// What passes may be quoted in a message.
bool is_plain_name(std::string_view name, size_t max_bytes) {
  return name.size() <= max_bytes && std::ranges::none_of(name, [](unsigned char c) { return c < ' '; });
}

void check_name(std::string_view name, std::string_view what) {
  if (is_plain_name(name, kMaxTensorNameBytes)) return;
  refuse("{}: the name {:?} has a control character or more than {} bytes", what, name.substr(0, 100),
         kMaxTensorNameBytes);
}

HeaderEntry read_entry(const SortedJson& entry, std::string_view name, std::string_view what) {
  check_name(name, what);
  const auto is_count = [](const SortedJson& n) {
    return n.is_number_unsigned() && n.get<uint64_t>() < uint64_t{1} << 62;
  };
  const auto has_counts = [&](const char* key, size_t least, size_t most) {
    return entry.contains(key) && entry[key].is_array() && entry[key].size() >= least &&
           entry[key].size() <= most && std::ranges::all_of(entry[key], is_count);
  };
  if (!has_counts("shape", 0, kMaxTensorDimensions) || !has_counts("data_offsets", 2, 2) ||
      !entry.contains("dtype") || !entry["dtype"].is_string() ||
      !is_plain_name(entry["dtype"].get<std::string>(), kMaxTypeNameBytes)) {
    refuse("{} is damaged: tensor {} lacks a valid dtype, shape or data_offsets", what, name);
  }
  return {entry["dtype"], entry["shape"], entry["data_offsets"][0], entry["data_offsets"][1]};
}

std::map<std::string, std::string> take_metadata(SortedJson& header, std::string_view what) {
  SortedJson entries = std::move(header["__metadata__"]);
  header.erase("__metadata__");
  if (!entries.is_null() && !entries.is_object())
    refuse("{} is damaged: its metadata is not an object", what);
  std::map<std::string, std::string> metadata;
  for (auto& [key, value] : entries.items()) {
    check_name(key, what);
    if (!value.is_string()) refuse("{} is damaged: metadata {} is not a string", what, key);
    metadata[key] = std::move(value.get_ref<std::string&>());
  }
  return metadata;
}

// The parts of a file that tensors have. Were they to overlap, a small file could pass for a huge one.
class ClaimedBytes {
 public:
  bool claim(size_t begin, size_t end) {
    if (begin == end) return true;
    const auto next = begin_by_end_.upper_bound(begin);
    if (next != begin_by_end_.end() && next->second < end) return false;
    begin_by_end_.emplace_hint(next, end, begin);
    return true;
  }

 private:
  std::map<size_t, size_t> begin_by_end_;
};

bool fills(const TensorView& tensor) {
  size_t bytes = dtype_bytes(tensor.type);
  for (const int64_t extent : tensor.shape) {
    if (__builtin_mul_overflow(bytes, extent, &bytes)) return false;
  }
  return bytes == tensor.bytes.size();
}

std::string_view header_of(std::string_view file, std::string_view what) {
  refuse_lfs_pointer(file, what);
  uint64_t length = 0;
  if (file.size() < kLengthBytes) refuse("{} is truncated: it has only {} bytes", what, file.size());
  std::memcpy(&length, file.data(), kLengthBytes);
  if (length > kMaxHeaderBytes) refuse("{} is not a safetensors file: its header is impossibly long", what);
  if (length > file.size() - kLengthBytes) refuse("{} is truncated within its header; copy it again", what);
  return file.substr(kLengthBytes, length);
}

}  // namespace

Safetensors parse_safetensors(std::string_view file, std::string_view what) {
  const std::string_view text = header_of(file, what);
  const std::string_view data = file.substr(kLengthBytes + text.size());
  SortedJson header = parse_sorted_json(text, fmt::format("{}'s header", what));
  if (!header.is_object()) refuse("{} is damaged: its header is not an object", what);

  Safetensors content{.metadata = take_metadata(header, what)};
  ClaimedBytes claimed;
  for (const auto& [name, description] : header.items()) {
    HeaderEntry entry = read_entry(description, name, what);
    if (entry.begin > entry.end) refuse("{} is damaged: tensor {} ends before it begins", what, name);
    if (entry.end > data.size()) {
      refuse("{} is truncated: tensor {} ends {} bytes past the file's end; copy it again", what, name,
             entry.end - data.size());
    }
    if (!claimed.claim(entry.begin, entry.end))
      refuse("{} is damaged: tensor {} overlaps another", what, name);

    const std::string_view bytes = data.substr(entry.begin, entry.end - entry.begin);
    const auto* type = std::ranges::find(kTypeNames, entry.type);
    if (type == kTypeNames.end()) {
      content.others[name] = {entry.type, std::move(entry.shape), bytes};
      continue;
    }
    TensorView tensor{static_cast<DType>(type - kTypeNames.begin()), std::move(entry.shape), bytes};
    if (!fills(tensor)) {
      refuse("{} is damaged: tensor {} has shape {} but {} bytes", what, name, describe_shape(tensor.shape),
             tensor.bytes.size());
    }
    content.tensors[name] = std::move(tensor);
  }
  return content;
}

std::string write_safetensors(const Safetensors& content) {
  std::string file;
  write_safetensors(content, [&](std::string_view piece) { file += piece; });
  return file;
}

void write_safetensors(const Safetensors& content, const std::function<void(std::string_view)>& append) {
  SortedJson header = SortedJson::object();
  if (!content.metadata.empty()) header["__metadata__"] = content.metadata;
  size_t offset = 0;
  for (const auto& [name, tensor] : content.tensors) {
    header[name] = {{"dtype", kTypeNames.at(static_cast<size_t>(tensor.type))},
                    {"shape", tensor.shape},
                    {"data_offsets", {offset, offset + tensor.bytes.size()}}};
    offset += tensor.bytes.size();
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');

  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(uint64_t{text.size()});
  append({length.data(), length.size()});
  append(text);
  for (const auto& [name, tensor] : content.tensors) append(tensor.bytes);
}

}  // namespace troupe
