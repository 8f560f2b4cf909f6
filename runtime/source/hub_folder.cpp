#include <unistd.h>

#include <cmath>
#include <fstream>

#include "runtime/common/error.h"
#include "runtime/common/files.h"
#include "runtime/common/json.h"
#include "runtime/common/sha256.h"
#include "runtime/source/blob_cache.h"
#include "runtime/source/environment.h"
#include "runtime/source/remote_folder.h"

namespace troupe::source {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxSmallFileBytes = 4096;

bool is_hex(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

struct HubAddress {
  std::string repo;
  std::string subfolder;  // empty, or ends with a slash
  std::string revision = "main";

  explicit HubAddress(std::string_view address) {
    const size_t at = address.find('@');
    if (at != std::string_view::npos) revision = address.substr(at + 1);
    std::string_view path = address.substr(0, at);
    if (path.ends_with('/')) path.remove_suffix(1);
    repo = path.substr(0, path.find('/', path.find('/') + 1));
    if (repo.size() < path.size()) subfolder = std::string(path.substr(repo.size() + 1)) + "/";
    if (!is_plain_path(path) || !is_plain_path(revision) || url_escape(repo, "/") != repo ||
        repo.find("--") != std::string::npos) {
      refuse("'{}' is not a hub address: the form is org/repo[/subfolder][@revision]", address);
    }
  }

  std::string cache_name() const {
    std::string name = repo;
    if (const size_t slash = name.find('/'); slash != std::string::npos) name.replace(slash, 1, "--");
    return "models--" + name;
  }
};

fs::path hub_home() { return path_setting({"HF_HOME"}, user_cache_folder() / "huggingface"); }

std::string hub_token() {
  if (is_switched_on({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) return {};
  std::string token = setting({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  const fs::path file = path_setting({"HF_TOKEN_PATH"}, hub_home() / "token");
  if (token.empty() && exists(file)) token = trimmed(read_file(file, kMaxSmallFileBytes));
  return token;
}

class HubFolder : public RemoteFolder {
 public:
  HubFolder(std::string_view address, const FetchOptions& options)
      : address_(address),
        options_(options),
        cache_(path_setting({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, hub_home() / "hub"),
               address_.cache_name()) {
    if (endpoint_.ends_with('/')) endpoint_.pop_back();
    if (is_switched_on({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"})) {
      offline_reason_ = "HF_HUB_OFFLINE is set";
    } else {
      list_online();
    }
    if (!offline_reason_.empty()) list_cached();
  }

  uint64_t fetch(const std::string& name, uint64_t max_bytes) override {
    if (!exists(local / name)) {
      if (!offline_reason_.empty()) fail_offline(name + " of " + address_.repo);
      const Blob blob = describe(name);
      check_download_size(name, blob.size, max_bytes);
      check(cache_.place(blob, local / name, options_), name);
    }
    check_download_size(name, file_size(local / name), max_bytes);
    return file_size(local / name);
  }

  // Only now, so that a run without a connection never finds a snapshot that is half there.
  void finish() override {
    if (cached_commit() == commit_) return;
    const fs::path temporary = fmt::format("{}.{}.tmp", reference().string(), gettid());
    create_directories(reference().parent_path());
    if (std::ofstream(temporary) << commit_ << std::flush) fs::rename(temporary, reference());
  }

 private:
  fs::path reference() const { return cache_.folder() / "refs" / address_.revision; }
  fs::path snapshot(const std::string& commit) const { return cache_.folder() / "snapshots" / commit; }

  std::string cached_commit() const {
    if (is_hex(address_.revision, 40)) return address_.revision;
    return exists(reference()) ? std::string(trimmed(read_file(reference(), kMaxSmallFileBytes))) : "";
  }
  bool is_cached() const {
    return is_hex(cached_commit(), 40) && exists(snapshot(cached_commit()) / address_.subfolder);
  }

  void use_commit(const std::string& commit) {
    if (!is_hex(commit, 40)) refuse("{} names no commit for {}", endpoint_, address_.repo);
    commit_ = commit;
    local = snapshot(commit) / address_.subfolder;
  }

  HttpRequest request(const std::string& path, const char* timeout_name) const {
    const double timeout = std::atof(setting({timeout_name}, "30").c_str());
    HttpRequest request{
        .url = endpoint_ + path,
        .max_silence = std::chrono::seconds(static_cast<int>(std::fmin(std::fmax(timeout, 1), 3600))),
        .ca_bundle = setting({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"})};
    if (!token_.empty()) request.headers.push_back("Authorization: Bearer " + token_);
    return request;
  }

  void list_online() {
    HttpRequest listing = request(
        "/api/models/" + address_.repo + "/revision/" + url_escape(address_.revision), "HF_HUB_ETAG_TIMEOUT");
    if (is_cached()) listing.attempts = 2;
    HttpResponse response;
    try {
      response = http_fetch(listing, options_);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::unavailable || !is_cached()) throw;
      pause_for({}, options_);
      offline_reason_ = error.what();
      return;
    }
    check(response, "the revision " + address_.revision);
    const SortedJson info = parse_sorted_json(response.body, "the answer of " + endpoint_);
    use_commit(info.at("sha"));
    for (const SortedJson& sibling : info.at("siblings")) {
      const std::string path = sibling.at("rfilename");
      if (path.starts_with(address_.subfolder) && is_plain_path(path))
        files.insert(path.substr(address_.subfolder.size()));
    }
  }

  void list_cached() {
    if (!is_cached()) fail_offline(address_.repo);
    use_commit(cached_commit());
    for (const auto& entry : fs::recursive_directory_iterator(local)) {
      if (entry.is_regular_file()) files.insert(entry.path().lexically_relative(local));
    }
  }

  Blob describe(const std::string& name) const {
    const std::string path =
        fmt::format("/{}/resolve/{}/{}", address_.repo, commit_, url_escape(address_.subfolder + name, "/"));
    HttpRequest head = request(path, "HF_HUB_ETAG_TIMEOUT");
    head.head = true;
    head.follow_redirects = false;
    // The hub describes a large file itself, and redirects to storage that knows it by another tag.
    HttpResponse response = http_fetch(head, options_);
    const bool linked =
        response.headers.contains("x-linked-size") && response.headers.contains("x-linked-etag");
    if (!linked && response.status / 100 == 3) {
      head.follow_redirects = true;
      response = http_fetch(head, options_);
    }
    if (!linked) check(response, name);

    std::string tag = response.header(linked ? "x-linked-etag" : "etag");
    if (tag.starts_with("W/")) tag.erase(0, 2);
    std::erase(tag, '"');
    const std::string size = response.header(linked ? "x-linked-size" : "content-length");
    if (size.empty()) refuse("{} doesn't give the size of {}", endpoint_, name);
    return {.name = is_hex(tag, 40) || is_hex(tag, 64) ? tag : sha256_hex(path),
            .size = std::strtoull(size.c_str(), nullptr, 10),
            .sha256 = is_hex(tag, 64) ? tag : "",
            .request = request(path, "HF_HUB_DOWNLOAD_TIMEOUT")};
  }

  void check(const HttpResponse& response, std::string_view what) const {
    if (response.ok()) return;
    const std::string code = response.header("x-error-code");
    if (code == "GatedRepo") {
      fail(ErrorKind::forbidden, "{} is gated: accept its terms on the hub, and set HF_TOKEN", address_.repo);
    }
    // To a caller without a token, the hub doesn't tell a missing repository from a private one.
    if (code == "RepoNotFound" || (response.status == 401 && token_.empty())) {
      fail(ErrorKind::not_found, "the hub has no {}; if it is private, set HF_TOKEN", address_.repo);
    }
    if (response.status == 401 || response.status == 403) {
      fail(ErrorKind::forbidden, "the hub refuses access to {} ({}); check HF_TOKEN", address_.repo,
           response.status);
    }
    if (response.status == 404)
      fail(ErrorKind::not_found, "the hub doesn't have {} of {}", what, address_.repo);
    fail(ErrorKind::unavailable, "the hub answers {} for {} of {}", response.status, what, address_.repo);
  }

  [[noreturn]] void fail_offline(std::string_view what) const {
    fail(ErrorKind::unavailable, "{} is not in the cache at {}, and {}", what, cache_.folder().string(),
         offline_reason_);
  }

  HubAddress address_;
  FetchOptions options_;
  BlobCache cache_;
  std::string endpoint_ = setting({"HF_ENDPOINT"}, "https://huggingface.co");
  std::string token_ = hub_token();
  std::string commit_;
  std::string offline_reason_;
};

}  // namespace

std::unique_ptr<RemoteFolder> open_hub_folder(std::string_view address, const FetchOptions& options) {
  return std::make_unique<HubFolder>(address, options);
}

}  // namespace troupe::source
