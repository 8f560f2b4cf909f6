#include "runtime/source/bucket.h"

#include <mutex>

#include "runtime/common/error.h"
#include "runtime/source/aws_keys.h"
#include "runtime/source/aws_profile.h"
#include "runtime/source/aws_replies.h"
#include "runtime/source/environment.h"
#include "runtime/source/remote_folder.h"

namespace troupe::source {

struct Bucket::State {
  FetchOptions options;
  std::string bucket;
  std::string prefix;  // empty, or ends with a slash
  AwsProfile profile;
  std::mutex mutex;
  std::string region = profile.region();  // until the bucket names its own
};

Bucket::Bucket(std::string_view address, const FetchOptions& options) : state_(std::make_unique<State>()) {
  const std::string_view path = address.starts_with("s3://") ? address.substr(5) : "";
  state_->options = options;
  std::string& bucket = state_->bucket = path.substr(0, path.find('/'));
  std::string& prefix = state_->prefix = path.substr(std::min(bucket.size() + 1, path.size()));
  if (!prefix.empty() && !prefix.ends_with('/')) prefix += '/';
  if (!is_plain_path(bucket) || url_escape(bucket) != bucket || !is_plain_path(prefix + "file"))
    refuse("'{}' is not an S3 address: the form is s3://bucket/prefix", address);
}

Bucket::~Bucket() = default;

void Bucket::put(std::string_view name, std::string_view bytes, size_t part_bytes) const {
  if (bytes.size() > part_bytes) return put_in_parts(name, bytes, part_bytes);
  check(send("PUT", path_of(name), bytes), name);
}

void Bucket::put_in_parts(std::string_view name, std::string_view bytes, size_t part_bytes) const {
  const HttpResponse begun = send("POST", path_of(name) + "?uploads=");
  check(begun, name);
  const std::string upload = "uploadId=" + url_escape(element_text(begun.body, "UploadId"));
  try {
    std::string parts;
    for (size_t number = 1, done = 0; done < bytes.size(); ++number, done += part_bytes) {
      const HttpResponse part = send("PUT", fmt::format("{}?partNumber={}&{}", path_of(name), number, upload),
                                     bytes.substr(done, part_bytes));
      check(part, name);
      parts +=
          fmt::format("<Part><PartNumber>{}</PartNumber><ETag>{}</ETag></Part>", number, part.header("etag"));
    }
    const HttpResponse joined = send("POST", path_of(name) + "?" + upload,
                                     "<CompleteMultipartUpload>" + parts + "</CompleteMultipartUpload>");
    check(joined, name);
    // S3 sends its 200 before it knows the outcome.
    if (element_text(joined.body, "ETag").empty())
      fail(ErrorKind::unavailable, "the parts of {} were not joined ({})", name, cause_of(joined));
  } catch (const Error&) {
    // Parts are billed until they are given up.
    try {
      http_fetch(request("DELETE", path_of(name) + "?" + upload), {.attempts = 1});
    } catch (const Error&) {
    }
    throw;
  }
}

void Bucket::get_file(std::string_view name, const std::filesystem::path& file) const {
  std::error_code ignored;
  std::filesystem::remove(file, ignored);
  const HttpResponse found = send("HEAD", path_of(name));
  check(found, name);
  if (found.header("content-length").empty())
    fail(ErrorKind::unavailable, "the server doesn't give the size of {}", name);
  const Object object{std::string(name), std::strtoull(found.header("content-length").c_str(), nullptr, 10),
                      found.header("etag")};
  try {
    check(http_download(request_for(object), file, object.size, state_->options, [](uint64_t) {}), name);
  } catch (const Error&) {
    std::filesystem::remove(file, ignored);
    throw;
  }
}

std::vector<Bucket::Object> Bucket::list(size_t max_objects) const {
  const std::string& prefix = state_->prefix;
  std::vector<Object> objects;
  std::string token;
  for (size_t pages = 0; pages == 0 || !token.empty(); ++pages) {
    // libcurl before 8.3 signs the query as it is, so it has to be in canonical order.
    const HttpResponse page =
        send("GET", fmt::format("/?{}list-type=2&prefix={}",
                                token.empty() ? "" : "continuation-token=" + url_escape(token) + "&",
                                url_escape(prefix)));
    check(page, "");
    // Otherwise a proxy's own page would look like an empty bucket.
    if (page.body.find("<ListBucketResult") == std::string::npos)
      fail(ErrorKind::unavailable, "the server of s3://{} answers, and not as S3 does", state_->bucket);
    for (std::string_view xml = page.body, entry; !(entry = next_element(xml, "Contents")).empty();) {
      const std::string key = element_text(entry, "Key");
      if (!key.starts_with(prefix)) continue;
      objects.push_back({key.substr(prefix.size()),
                         std::strtoull(element_text(entry, "Size").c_str(), nullptr, 10),
                         element_text(entry, "ETag")});
    }
    // The pages are limited too, since a server could send empty ones for ever.
    if (objects.size() > max_objects || pages > std::max<size_t>(max_objects / 100, 1000))
      refuse("s3://{}/{} holds over {} objects; name a folder within it", state_->bucket, prefix,
             max_objects);
    token = element_text(page.body, "IsTruncated") == "true"
                ? element_text(page.body, "NextContinuationToken")
                : "";
  }
  return objects;
}

void Bucket::remove(std::string_view name) const {
  const HttpResponse response = send("DELETE", path_of(name));
  if (element_text(response.body, "Code") != "NoSuchKey") check(response, name);
}

const std::string& Bucket::bucket_name() const { return state_->bucket; }

std::string Bucket::identity(const Object& object) const {
  return fmt::format("{}\n{}{}\n{}\n{}", state_->profile.endpoint("s3"), state_->prefix, object.name,
                     object.etag, object.size);
}

HttpRequest Bucket::request_for(const Object& object) const {
  HttpRequest get = request("GET", path_of(object.name));
  if (!object.etag.empty()) get.headers.push_back("If-Match: " + object.etag);
  return get;
}

void Bucket::check(const HttpResponse& response, std::string_view name) const {
  if (response.ok()) return;
  const std::string what = fmt::format("s3://{}/{}{}", state_->bucket, state_->prefix, name);
  const std::string cause = cause_of(response);
  if (response.status == 404) fail(ErrorKind::not_found, "{} doesn't exist ({})", what, cause);
  if (response.status == 412) fail(ErrorKind::unavailable, "{} changed during the download; try again", what);
  if (response.status == 401 || response.status == 403 || cause.ends_with("Token")) {
    fail(ErrorKind::forbidden, "access to {} is refused ({}); {}", what, cause,
         !current_aws_keys(state_->options).id.empty() ? "check the AWS credentials and their rights"
         : setting({"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"}).empty()
             ? "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or name another source of credentials"
             : "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI names no host, so set "
               "AWS_CONTAINER_CREDENTIALS_FULL_URI");
  }
  refuse("the server refuses a request for {} ({})", what, cause);
}

std::string Bucket::path_of(std::string_view name) const {
  if (!is_plain_path(name)) refuse("'{}' can't name an object", name);
  return "/" + url_escape(state_->prefix + std::string(name), "/");
}

HttpRequest Bucket::request(const std::string& method, const std::string& path, std::string_view body) const {
  const std::lock_guard lock(state_->mutex);
  HttpRequest request{.method = method,
                      .url = state_->profile.bucket_url(state_->bucket, state_->region) + path,
                      .body = body,
                      .follow_redirects = false,
                      .ca_bundle = state_->profile.ca_bundle(),
                      .aws_keys = [this] { return current_aws_keys(state_->options); },
                      .aws_scope = state_->region + ":s3"};
  if (method == "PUT" || method == "POST") request.headers = {"Content-Type: application/octet-stream"};
  return request;
}

HttpResponse Bucket::send(const std::string& method, const std::string& path, std::string_view body) const {
  const HttpRequest first = request(method, path, body);
  HttpResponse response = http_fetch(first, state_->options);
  std::string home = response.header("x-amz-bucket-region");
  if (home.empty() && !response.ok()) home = element_text(response.body, "Region");
  if (response.ok() || home.empty() || first.aws_scope == home + ":s3") return response;
  {
    const std::lock_guard lock(state_->mutex);
    state_->region = url_escape(home);
  }
  return http_fetch(request(method, path, body), state_->options);
}

}  // namespace troupe::source
