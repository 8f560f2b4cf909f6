#include "runtime/source/source.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "runtime/adapter/saved_files.h"
#include "runtime/common/error.h"
#include "runtime/common/files.h"
#include "runtime/common/json.h"
#include "runtime/model/quantisation_config.h"
#include "runtime/source/cached_copies.h"
#include "runtime/source/environment.h"
#include "runtime/source/http.h"
#include "runtime/source/remote_folder.h"
#include "runtime/text/model_text.h"

namespace troupe {
namespace source {
namespace {

constexpr size_t kMaxPathBytes = 1024;

// The files to take from one folder of a source, within the limit on their total size.
class Selection {
 public:
  Selection(std::string address, std::unique_ptr<RemoteFolder> remote, uint64_t max_bytes)
      : address_(std::move(address)), room_(max_bytes), remote_(std::move(remote)) {}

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
    std::pair<std::optional<uint64_t>, std::string> last;
    for (const std::string& file : remote_->files) {
      const std::string folder = file.substr(0, file.find('/'));
      if (checkpoint_step(folder) && file == folder + "/adapter_config.json")
        last = std::max(last, {checkpoint_step(folder), folder + "/"});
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

// What an earlier fetch left.
class CachedFolder : public RemoteFolder {
 public:
  explicit CachedFolder(const std::filesystem::path& folder) {
    local = folder;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(local)) {
      if (entry.is_regular_file()) files.insert(entry.path().lexically_relative(local));
    }
  }

  uint64_t fetch(const std::string& name, uint64_t max_bytes) override {
    if (!files.contains(name)) fail(ErrorKind::not_found, "it has no {}", name);
    check_download_size(name, file_size(local / name), max_bytes);
    return file_size(local / name);
  }
};

// One fetch of a source, from its server or else from the cache.
class Fetch {
 public:
  using Take = std::function<std::filesystem::path(Selection)>;

  Fetch(const std::string& address, Content content, FetchOptions options, Take take)
      : address_(address), content_(content), options_(std::move(options)), take_(std::move(take)) {
    if (address.starts_with("s3://")) return;
    if (is_remote_source(address) && !address.starts_with("hf://"))
      refuse("cannot read {}: a source is a folder, hf://... or s3://...", address);
    readings_ = parse_hub_address(address);
    std::erase_if(readings_,
                  [&](const HubAddress& each) { return options_.admits && !options_.admits(each.text()); });
    if (readings_.empty()) fail(ErrorKind::forbidden, "{} may not be fetched", address);
  }

  std::filesystem::path run() {
    std::string lack;
    std::filesystem::path cached = from_cache(lack);
    if (!readings_.empty() && is_switched_on({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"})) {
      if (!cached.empty()) return cached;
      fail(ErrorKind::not_found, "{} is not in the cache at {}{}, and HF_HUB_OFFLINE is set", address_,
           hub_cache_root().string(), lack);
    }
    if (cached.empty()) return from_server();
    // With a cached copy to fall back on, the server gets little patience.
    options_.attempts = 2;
    options_.max_wait = {};
    try {
      return from_server();
    } catch (const Error& error) {
      pause_for({}, options_);  // throws if the fetch was cancelled
      const bool hidden =
          error.kind() == ErrorKind::forbidden || dynamic_cast<const MissingRepository*>(&error);
      if (!hidden && error.kind() != ErrorKind::unavailable) throw;
      spdlog::warn("using the cached copy of {}: {}", address_, error.what());
      return cached;
    }
  }

 private:
  // Empty unless all that is wanted is there. `lack` may then say what is missing.
  std::filesystem::path from_cache(std::string& lack) const {
    std::vector<std::filesystem::path> folders;
    if (readings_.empty()) folders.push_back(cached_s3_folder(address_, content_));
    for (const HubAddress& reading : readings_) folders.push_back(cached_hub_folder(reading));
    for (const std::filesystem::path& folder : folders) {
      try {
        if (is_directory(folder))
          return take_({"it", std::make_unique<CachedFolder>(folder), options_.max_bytes});
      } catch (const Error& error) {
        lack = fmt::format(" ({})", error.what());
      }
    }
    return {};
  }

  std::filesystem::path from_server() const {
    if (readings_.empty())
      return take_({address_, open_s3_folder(address_, content_, options_), options_.max_bytes});
    for (size_t i = 0;; ++i) {
      try {
        return take_({address_, open_hub_folder(readings_[i], options_), options_.max_bytes});
      } catch (const MissingRevision&) {
        if (i + 1 == readings_.size()) throw;
      }
    }
  }

  std::string address_;
  Content content_;
  FetchOptions options_;
  Take take_;
  std::vector<HubAddress> readings_;  // none for S3
};

std::filesystem::path fetch(const std::string& address, Content content, const FetchOptions& options,
                            Fetch::Take take) {
  try {
    return Fetch(address, content, options, std::move(take)).run();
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

std::vector<std::string> readings_of(const std::string& source) {
  if (!source.starts_with("hf://")) return {source};
  std::vector<std::string> readings;
  for (const source::HubAddress& reading : source::parse_hub_address(source))
    readings.push_back(reading.text());
  return readings;
}

std::filesystem::path resolve_model(const std::string& model, ModelFiles files, const FetchOptions& options) {
  std::filesystem::path folder = model;
  std::error_code unreadable;
  if (is_remote_source(model) || !is_directory(folder, unreadable)) {
    if (!is_remote_source(model) && !source::is_plain_path(model))
      fail(ErrorKind::not_found, "the model folder {} doesn't exist", model);
    folder = source::fetch(model, source::Content::model, options,
                           [&](source::Selection from) { return from.model(files); });
  }
  source::hold_cached_copy(folder);
  return folder;
}

std::filesystem::path fetch_adapter(const std::string& source, const FetchOptions& options) {
  return source::fetch(source, source::Content::adapter, options,
                       [](source::Selection from) { return from.adapter(); });
}

}  // namespace troupe
