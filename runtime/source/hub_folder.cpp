#include <cmath>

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
  HubFolder(HubAddress address, FetchOptions options)
      : address_(std::move(address)),
        options_(std::move(options)),
        cache_(hub_cache_root(), address_.cache_name()) {
    if (endpoint_.ends_with('/')) endpoint_.pop_back();
    list();
  }

  uint64_t fetch(const std::string& name, uint64_t max_bytes) override {
    if (!files.contains(name))
      fail(ErrorKind::not_found, "the hub doesn't have {} of {}", name, address_.repo);
    if (!exists(local / name)) {
      const Blob blob = describe(name);
      check_download_size(name, blob.size, max_bytes);
      check(cache_.place(blob, local / name, options_), name);
    }
    check_download_size(name, file_size(local / name), max_bytes);
    return file_size(local / name);
  }

  void finish() override {
    if (!is_hex(address_.revision, 40)) cache_.set_reference(address_.branch(), {commit_});
  }

 private:
  HttpRequest request(const std::string& path, const char* timeout_name) const {
    const double timeout = std::atof(setting({timeout_name}, "30").c_str());
    HttpRequest request{
        .url = endpoint_ + path,
        .max_silence = std::chrono::seconds(static_cast<int>(std::fmin(std::fmax(timeout, 1), 3600))),
        .ca_bundle = setting({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"})};
    if (!token_.empty()) request.headers.push_back("Authorization: Bearer " + token_);
    return request;
  }

  void list() {
    const std::string path = "/api/models/" + address_.repo + "/revision/" + url_escape(address_.branch());
    const HttpResponse response = http_fetch(request(path, "HF_HUB_ETAG_TIMEOUT"), options_);
    const std::string revision = "the revision " + address_.branch();
    if (response.status == 404 && response.header("x-error-code") != "RepoNotFound")
      throw MissingRevision(ErrorKind::not_found,
                            fmt::format("the hub doesn't have {} of {}", revision, address_.repo));
    check(response, revision);
    if (!trimmed(response.body).starts_with('{'))
      fail(ErrorKind::unavailable, "{} answers, and not as the hub does", endpoint_);
    const SortedJson info = parse_sorted_json(response.body, "the answer of " + endpoint_);
    commit_ = info.at("sha");
    if (!is_hex(commit_, 40)) refuse("{} names no commit for {}", endpoint_, address_.repo);
    local = cache_.snapshot(commit_) / address_.subfolder;
    for (const SortedJson& sibling : info.at("siblings")) {
      const std::string file = sibling.at("rfilename");
      if (file.starts_with(address_.subfolder) && is_plain_path(file))
        files.insert(file.substr(address_.subfolder.size()));
    }
  }

  Blob describe(const std::string& name) const {
    const std::string path =
        fmt::format("/{}/resolve/{}/{}", address_.repo, commit_, url_escape(address_.subfolder + name, "/"));
    HttpRequest head = request(path, "HF_HUB_ETAG_TIMEOUT");
    head.method = "HEAD";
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
      throw MissingRepository(
          ErrorKind::not_found,
          fmt::format("the hub has no {}; if it is private, set HF_TOKEN", address_.repo));
    }
    if (response.status == 401 || response.status == 403) {
      fail(ErrorKind::forbidden, "the hub refuses access to {} ({}); check HF_TOKEN", address_.repo,
           response.status);
    }
    fail(ErrorKind::unavailable, "the hub answers {} for {} of {}", response.status, what, address_.repo);
  }

  HubAddress address_;
  FetchOptions options_;
  BlobCache cache_;
  std::string endpoint_ = setting({"HF_ENDPOINT"}, "https://huggingface.co");
  std::string token_ = hub_token();
  std::string commit_;
};

}  // namespace

fs::path hub_cache_root() {
  return path_setting({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, hub_home() / "hub");
}

std::unique_ptr<RemoteFolder> open_hub_folder(const HubAddress& address, const FetchOptions& options) {
  return std::make_unique<HubFolder>(address, options);
}

fs::path cached_hub_folder(const HubAddress& address) {
  const BlobCache cache(hub_cache_root(), address.cache_name());
  const std::string commit =
      is_hex(address.revision, 40) ? address.revision : cache.reference(address.branch()).snapshot;
  return commit.empty() ? "" : cache.snapshot(commit) / address.subfolder;
}

}  // namespace troupe::source
