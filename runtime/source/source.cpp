#include "runtime/source/source.h"

#include <algorithm>
#include <charconv>

#include "runtime/common/error.h"
#include "runtime/common/files.h"
#include "runtime/common/json.h"
#include "runtime/model/quantisation_config.h"
#include "runtime/source/remote_folder.h"
#include "runtime/text/model_text.h"

namespace troupe {
namespace source {
namespace {

constexpr size_t kMaxPathBytes = 1024;

// The files to take from one folder of a source, within the limit on their total size.
class Selection {
 public:
  Selection(const std::string& address, Content content, const FetchOptions& options)
      : address_(address), room_(options.max_bytes) {
    const size_t scheme_end = address.find("://");
    const std::string scheme = is_remote_source(address) ? address.substr(0, scheme_end) : "hf";
    const std::string rest = is_remote_source(address) ? address.substr(scheme_end + 3) : address;
    if (scheme != "hf" && scheme != "s3")
      refuse("cannot read {}: a source is a folder, hf://... or s3://...", address);
    remote_ = scheme == "hf" ? open_hub_folder(rest, options) : open_s3_folder(rest, content, options);
  }

  std::filesystem::path model(ModelFiles files) {
    require("config.json");
    if (files == ModelFiles::all && !take_if_present("model.safetensors")) take_shards();
    for (const std::string_view name : kQuantisationFiles)
      take_if_present(std::string(name), kMaxConfigBytes);
    return finish_with("config.json");
  }

  std::filesystem::path adapter() {
    if (!has("adapter_config.json")) subfolder_ = last_checkpoint();
    require("adapter_config.json");
    if (!take_if_present("adapter_model.safetensors") && !take_if_present("adapter_model.bin")) {
      require("adapter_model.safetensors");
    }
    return finish_with("adapter_config.json");
  }

 private:
  bool has(const std::string& name) const { return remote_->files.contains(subfolder_ + name); }
  void take(const std::string& name, uint64_t max_bytes = UINT64_MAX) {
    room_ -= remote_->fetch(subfolder_ + name, std::min(room_, max_bytes));
  }

  bool take_if_present(const std::string& name, uint64_t max_bytes = UINT64_MAX) {
    if (has(name)) take(name, max_bytes);
    return has(name);
  }

  void require(const std::string& name) const {
    if (has(name)) return;
    const auto below = std::ranges::find_if(
        remote_->files, [&](const std::string& file) { return file.ends_with("/" + name); });
    fail(ErrorKind::not_found, "{} has no {}{}", address_, name,
         below == remote_->files.end()
             ? ""
             : "; name a subfolder, such as " + below->substr(0, below->rfind('/')));
  }

  void take_shards() {
    const std::string index = "model.safetensors.index.json";
    if (!take_if_present(index, kMaxIndexBytes)) require("model.safetensors");
    const SortedJson map =
        parse_sorted_json(read_file(remote_->local / index, kMaxIndexBytes), index).at("weight_map");
    for (const std::string& shard : std::set<std::string>(map.begin(), map.end())) {
      if (!is_plain_path(shard))
        refuse("{} of {} names the file {}, outside its folder", index, address_, shard);
      take(shard);
    }
  }

  std::string last_checkpoint() const {
    constexpr std::string_view kPrefix = "checkpoint-";
    std::pair<uint64_t, std::string> last;
    for (const std::string_view file : remote_->files) {
      if (!file.starts_with(kPrefix)) continue;
      uint64_t step = 0;
      const char* end = std::from_chars(file.begin() + kPrefix.size(), file.end(), step).ptr;
      if (std::string_view(end) == "/adapter_config.json")
        last = std::max(last, {step, {file.begin(), end + 1}});
    }
    return last.second;
  }

  // The config comes last, so that a cached folder that has it is whole.
  std::filesystem::path finish_with(const std::string& config) {
    for (const std::string_view name : kTextFileNames) {
      const bool superseded = name == "tokenizer.model" && has("tokenizer.json");
      if (name != config && !superseded) take_if_present(std::string(name), kMaxTextFileBytes);
    }
    take(config, kMaxConfigBytes);
    remote_->finish();
    return (remote_->local / subfolder_ / config).parent_path();
  }

  std::string address_;
  uint64_t room_;
  std::unique_ptr<RemoteFolder> remote_;
  std::string subfolder_;
};

template <class Fetch>
std::filesystem::path with_plain_errors(const std::string& address, Fetch fetch) {
  try {
    return fetch();
  } catch (const SortedJson::exception& error) {
    refuse("the list of files of {} is malformed: {}", address, error.what());
  } catch (const std::filesystem::filesystem_error& error) {
    fail(ErrorKind::unavailable, "cannot keep {} in {}: {}", address, error.path1().string(),
         error.code().message());
  }
}

}  // namespace

bool is_plain_path(std::string_view path) {
  const std::string framed = "/" + std::string(path) + "/";
  return path.size() <= kMaxPathBytes &&
         std::ranges::none_of(path, [](uint8_t byte) { return byte < 0x20; }) &&
         std::ranges::none_of(std::array{"//", "/./", "/../"},
                              [&](const char* part) { return framed.find(part) != std::string::npos; });
}

void check_download_size(std::string_view name, uint64_t size, uint64_t max_bytes) {
  if (size > max_bytes) refuse("{} has {} bytes, and the limit leaves room for {}", name, size, max_bytes);
}

}  // namespace source

bool is_remote_source(std::string_view source) { return source.find("://") != std::string_view::npos; }

std::filesystem::path resolve_model(const std::string& model, ModelFiles files, const FetchOptions& options) {
  if (!is_remote_source(model)) {
    std::error_code unreadable;
    if (std::filesystem::is_directory(model, unreadable)) return model;
    if (!source::is_plain_path(model)) fail(ErrorKind::not_found, "the model folder {} doesn't exist", model);
  }
  return source::with_plain_errors(
      model, [&] { return source::Selection(model, source::Content::model, options).model(files); });
}

std::filesystem::path fetch_adapter(const std::string& source, const FetchOptions& options) {
  return source::with_plain_errors(
      source, [&] { return source::Selection(source, source::Content::adapter, options).adapter(); });
}

}  // namespace troupe
