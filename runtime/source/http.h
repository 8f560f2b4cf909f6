#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <vector>

#include "runtime/source/source.h"

namespace troupe::source {

struct AwsKeys {
  std::string id;  // empty: requests go unsigned
  std::string secret;
  std::string session_token;
};

struct HttpRequest {
  std::string method = "GET";
  std::string url;
  std::vector<std::string> headers;
  std::string_view body;  // of a PUT or a POST
  bool use_proxy = true;
  bool follow_redirects = true;  // Authorization never goes on to another host
  std::chrono::seconds max_silence{30};
  std::string ca_bundle;
  // If set, it is asked before each try, since a download may outlast temporary keys.
  std::function<AwsKeys()> aws_keys;
  std::string aws_scope;  // REGION:SERVICE
};

struct HttpResponse {
  long status = 0;
  std::map<std::string, std::string> headers;  // by lower-case name
  std::string body;
  long retry_after = 0;  // in seconds

  bool ok() const { return status / 100 == 2; }
  std::string header(const std::string& name) const { return headers.contains(name) ? headers.at(name) : ""; }
};

// Both try again after a broken connection, a 429 or a 5xx, and throw Error(unavailable) when they give up.
HttpResponse http_fetch(const HttpRequest& request, const FetchOptions& options);
// Adds to `file` until it has `size` bytes. Any other status than 2xx leaves it as it is.
HttpResponse http_download(const HttpRequest& request, const std::filesystem::path& file, uint64_t size,
                           const FetchOptions& options, const std::function<void(uint64_t)>& on_progress);

// Percent-encodes all but unreserved characters and those in `keep`.
std::string url_escape(std::string_view text, std::string_view keep = {});
std::string url_unescape(std::string_view text);
// Sleeps, and throws if the fetch is cancelled.
void pause_for(std::chrono::milliseconds time, const FetchOptions& options);

}  // namespace troupe::source
