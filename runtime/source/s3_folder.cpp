#include <charconv>
#include <optional>

#include "runtime/common/error.h"
#include "runtime/common/sha256.h"
#include "runtime/source/aws_settings.h"
#include "runtime/source/blob_cache.h"
#include "runtime/source/cache_pruning.h"
#include "runtime/source/environment.h"
#include "runtime/source/remote_folder.h"
#include "runtime/text/unicode/unicode.h"

namespace troupe::source {
namespace {

constexpr size_t kMaxObjects = 100'000;
constexpr int kMaxPages = 1000;
// The store keeps its own copy of an adapter, whereas a model is read from here at every start.
constexpr std::chrono::hours kAdapterCacheTime{24};

// S3's answers need no more of XML than this: the content of the next <tag>, after which `xml` then begins.
std::string_view next_element(std::string_view& xml, const std::string& tag) {
  const size_t open = xml.find("<" + tag + ">");
  const size_t close = xml.find("</" + tag + ">", open);
  if (close == std::string_view::npos) return xml = {};
  const size_t begin = open + tag.size() + 2;
  const std::string_view content = xml.substr(begin, close - begin);
  xml.remove_prefix(close);
  return content;
}

char32_t entity_character(std::string_view name) {
  for (const auto& [known, character] :
       {std::pair{"amp", '&'}, {"lt", '<'}, {"gt", '>'}, {"quot", '"'}, {"apos", '\''}}) {
    if (name == known) return character;
  }
  uint32_t number = '?';
  const bool hex = name.starts_with("#x");
  if (name.starts_with('#')) std::from_chars(name.begin() + 1 + hex, name.end(), number, hex ? 16 : 10);
  return number;
}

std::string element_text(std::string_view xml, const std::string& tag) {
  std::string_view rest = next_element(xml, tag);
  std::string text;
  for (size_t begin = 0, end = 0; (end = rest.find(';', begin = rest.find('&'))) != std::string_view::npos;) {
    text += rest.substr(0, begin);
    unicode::append(text, entity_character(rest.substr(begin + 1, end - begin - 1)));
    rest.remove_prefix(end + 1);
  }
  return text.append(rest);
}

class S3Folder : public RemoteFolder {
 public:
  S3Folder(std::string_view address, Content content, const FetchOptions& options)
      : options_(options),
        bucket_(address.substr(0, address.find('/'))),
        prefix_(address.substr(std::min(bucket_.size() + 1, address.size()))),
        root_(user_cache_folder() / "troupe" / (content == Content::model ? "s3" : "s3-adapters")),
        cache_(root_, bucket_) {
    if (!prefix_.empty() && !prefix_.ends_with('/')) prefix_ += '/';
    if (!is_plain_path(bucket_) || url_escape(bucket_) != bucket_ || !is_plain_path(prefix_ + "file")) {
      refuse("'s3://{}' is not an S3 address: the form is s3://bucket/prefix", address);
    }
    if (content == Content::adapter) in_use_ = prune_and_hold(root_, kAdapterCacheTime, options);
    std::string token;
    for (int page = 0; page == 0 || !token.empty(); ++page) {
      if (page == kMaxPages || objects_.size() > kMaxObjects) {
        refuse("s3://{} holds over {} objects; name the adapter's own folder", address, kMaxObjects);
      }
      token = list_page(token);
    }
    std::string version;
    for (const auto& [name, object] : objects_) version += blob_name(name);
    local = cache_.folder() / "snapshots" / sha256_hex(version);
  }

  uint64_t fetch(const std::string& name, uint64_t max_bytes) override {
    if (!objects_.contains(name))
      fail(ErrorKind::not_found, "s3://{}/{}{} is missing", bucket_, prefix_, name);
    const Object& object = objects_.at(name);
    check_download_size(name, object.size, max_bytes);
    Blob blob{.name = blob_name(name),
              .size = object.size,
              .request = request("/" + url_escape(prefix_ + name, "/"))};
    blob.request.headers.push_back("If-Match: " + object.etag);
    check(cache_.place(blob, local / name, options_), name);
    return object.size;
  }

 private:
  struct Object {
    uint64_t size;
    std::string etag;
  };

  std::string blob_name(const std::string& name) const {
    const Object& object = objects_.at(name);
    return sha256_hex(
        fmt::format("{}\n{}{}\n{}\n{}", aws_.endpoint, prefix_, name, object.etag, object.size));
  }

  std::string bucket_url() const {
    if (!aws_.endpoint.empty()) return aws_.endpoint + "/" + bucket_;
    const std::string host =
        fmt::format("s3.{}.amazonaws.com{}", aws_.region, aws_.region.starts_with("cn-") ? ".cn" : "");
    // Amazon's certificate doesn't cover a bucket with a dot as a host name.
    return "https://" +
           (bucket_.find('.') == std::string::npos ? bucket_ + "." + host : host + "/" + bucket_);
  }

  HttpRequest request(const std::string& path) const {
    HttpRequest request{.url = bucket_url() + path,
                        .headers = {"x-amz-content-sha256: " + sha256_hex("")},
                        .follow_redirects = false,
                        .ca_bundle = aws_.ca_bundle,
                        .aws_region = aws_.region,
                        .aws_key_id = aws_.key_id,
                        .aws_secret = aws_.secret};
    if (!aws_.session_token.empty()) request.headers.push_back("x-amz-security-token: " + aws_.session_token);
    return request;
  }

  // Returns the next page's token, if there is one.
  std::string list_page(const std::string& token) {
    // libcurl before 8.3 signs the query as it is, so it has to be in canonical order.
    const std::string query = fmt::format(
        "/?{}list-type=2&prefix={}", token.empty() ? "" : "continuation-token=" + url_escape(token) + "&",
        url_escape(prefix_));
    HttpResponse response = http_fetch(request(query), options_);
    const std::string home = response.header("x-amz-bucket-region");
    if (!response.ok() && !home.empty() && home != aws_.region) {
      aws_.region = url_escape(home);
      response = http_fetch(request(query), options_);
    }
    check(response, "");
    for (std::string_view xml = response.body, entry; !(entry = next_element(xml, "Contents")).empty();) {
      const std::string key = element_text(entry, "Key");
      if (!key.starts_with(prefix_) || !is_plain_path(key)) continue;
      const std::string name = key.substr(prefix_.size());
      files.insert(name);
      objects_[name] = {std::strtoull(element_text(entry, "Size").c_str(), nullptr, 10),
                        element_text(entry, "ETag")};
    }
    return element_text(response.body, "IsTruncated") == "true"
               ? element_text(response.body, "NextContinuationToken")
               : "";
  }

  void check(const HttpResponse& response, std::string_view name) const {
    if (response.ok()) return;
    const std::string what = fmt::format("s3://{}/{}{}", bucket_, prefix_, name);
    const std::string cause =
        fmt::format("{} {}", response.status, url_escape(element_text(response.body, "Code").substr(0, 100)));
    if (response.status == 404) fail(ErrorKind::not_found, "{} doesn't exist ({})", what, cause);
    if (response.status == 412)
      fail(ErrorKind::unavailable, "{} changed during the download; try again", what);
    if (response.status == 401 || response.status == 403) {
      fail(ErrorKind::forbidden,
           "access to {} is refused ({}); {} AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY", what, cause,
           aws_.key_id.empty() ? "set" : "check");
    }
    refuse("cannot read {} ({})", what, cause);
  }

  FetchOptions options_;
  AwsSettings aws_ = read_aws_settings();
  std::string bucket_;
  std::string prefix_;  // empty, or ends with a slash
  std::filesystem::path root_;
  BlobCache cache_;
  std::optional<FileLock> in_use_;
  std::map<std::string, Object> objects_;
};

}  // namespace

std::unique_ptr<RemoteFolder> open_s3_folder(std::string_view address, Content content,
                                             const FetchOptions& options) {
  return std::make_unique<S3Folder>(address, content, options);
}

}  // namespace troupe::source
