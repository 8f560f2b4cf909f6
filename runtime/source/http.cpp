#include "runtime/source/http.h"

#include <curl/curl.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <sstream>
#include <thread>
#include <utility>

#include "runtime/common/error.h"
#include "runtime/common/letter_case.h"
#include "runtime/common/sha256.h"

namespace troupe::source {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMaxResponseBytes = 64 << 20;
constexpr long kLongestPause = 86400;  // seconds

bool is_cancelled(const FetchOptions& options) { return options.cancel && *options.cancel; }

// One try at a request.
class Transfer {
 public:
  // Takes a part of a successful response's body. False gives up.
  using Sink = std::function<bool(long status, std::string_view bytes)>;

  Transfer(const HttpRequest& request, const FetchOptions& options, Sink sink = {})
      : options_(options), sink_(std::move(sink)) {
    for (const std::string& header : request.headers) add_header(header);
    if (request.aws_keys) sign(request);
    set(CURLOPT_URL, request.url.c_str());
    set(CURLOPT_HTTPHEADER, headers_.get());
    set(CURLOPT_USERAGENT, "troupe");
    set(CURLOPT_PROTOCOLS_STR, "http,https");
    set(CURLOPT_NOBODY, long{request.method == "HEAD"});
    set(CURLOPT_CUSTOMREQUEST, request.method.c_str());
    if (request.method == "PUT" || request.method == "POST") {
      set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(request.body.size()));
      set(CURLOPT_POSTFIELDS, request.body.empty() ? "" : request.body.data());
    }
    set(CURLOPT_FOLLOWLOCATION, long{request.follow_redirects});
    set(CURLOPT_MAXREDIRS, 10L);
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_CONNECTTIMEOUT, std::min<long>(request.max_silence.count(), 30));
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_LOW_SPEED_TIME, static_cast<long>(request.max_silence.count()));
    set(CURLOPT_BUFFERSIZE, 512L << 10);
    if (!request.ca_bundle.empty()) set(CURLOPT_CAINFO, request.ca_bundle.c_str());
    if (!request.use_proxy) set(CURLOPT_PROXY, "");
    set(CURLOPT_WRITEFUNCTION, on_body);
    set(CURLOPT_WRITEDATA, this);
    set(CURLOPT_XFERINFOFUNCTION, on_tick);
    set(CURLOPT_XFERINFODATA, this);
    set(CURLOPT_NOPROGRESS, 0L);
  }

  CURLcode perform() {
    const CURLcode code = curl_easy_perform(curl_.get());
    curl_easy_getinfo(curl_.get(), CURLINFO_RESPONSE_CODE, &response.status);
    curl_off_t retry_after = 0;
    curl_easy_getinfo(curl_.get(), CURLINFO_RETRY_AFTER, &retry_after);
    response.retry_after = retry_after;
    for (curl_header* header = nullptr;
         (header = curl_easy_nextheader(curl_.get(), CURLH_HEADER, -1, header));) {
      response.headers[ascii_lower(header->name)] = header->value;
    }
    return code;
  }

  HttpResponse response;

 private:
  template <class Setting>
  void set(CURLoption option, Setting value) {
    curl_easy_setopt(curl_.get(), option, value);
  }

  void add_header(const std::string& line) {
    if (line.find_first_of("\r\n") != std::string::npos) refuse("a token or a key holds a line break");
    headers_.reset(curl_slist_append(headers_.release(), line.c_str()));
  }

  void sign(const HttpRequest& request) {
    add_header("x-amz-content-sha256: " + sha256_hex(request.body));
    const AwsKeys keys = request.aws_keys();
    if (keys.id.empty()) return;
    if (!keys.session_token.empty()) add_header("x-amz-security-token: " + keys.session_token);
    set(CURLOPT_AWS_SIGV4, ("aws:amz:" + request.aws_scope).c_str());
    set(CURLOPT_USERNAME, keys.id.c_str());
    set(CURLOPT_PASSWORD, keys.secret.c_str());
  }

  static size_t on_body(char* data, size_t, size_t size, void* context) {
    auto& self = *static_cast<Transfer*>(context);
    curl_easy_getinfo(self.curl_.get(), CURLINFO_RESPONSE_CODE, &self.response.status);
    if (self.sink_ && self.response.ok()) return self.sink_(self.response.status, {data, size}) ? size : 0;
    return self.response.body.append(data, size).size() <= kMaxResponseBytes ? size : 0;
  }

  static int on_tick(void* context, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    return is_cancelled(static_cast<Transfer*>(context)->options_);
  }

  const FetchOptions& options_;
  Sink sink_;
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers_{nullptr, curl_slist_free_all};
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> curl_{curl_easy_init(), curl_easy_cleanup};
};

bool may_pass(CURLcode code) {
  return code != CURLE_WRITE_ERROR && code != CURLE_URL_MALFORMAT && code != CURLE_UNSUPPORTED_PROTOCOL &&
         code != CURLE_PEER_FAILED_VERIFICATION && code != CURLE_SSL_CACERT_BADFILE;
}

// The hub sends no Retry-After, but the seconds until each used-up quota is renewed: "api";r=0;t=55
std::chrono::seconds pause_asked_by(const HttpResponse& response) {
  long seconds = response.retry_after;
  std::string quotas = response.status == 429 ? response.header("ratelimit") : "";
  std::erase(quotas, ' ');
  std::istringstream list(quotas);
  for (std::string quota; std::getline(list, quota, ',');) {
    const size_t time = quota.find(";t=");
    // One more, as the time is rounded down.
    if ((quota + ";").find(";r=0;") != std::string::npos && time != std::string::npos)
      seconds = std::max(seconds, 1 + std::min(std::strtol(&quota[time + 3], nullptr, 10), kLongestPause));
  }
  return std::chrono::seconds(std::min(seconds, kLongestPause));
}

// True if the response is final. Otherwise waits for the next try, or throws if there is to be none.
bool settle(const HttpRequest& request, CURLcode code, const HttpResponse& response, int failures,
            const FetchOptions& options) {
  const bool busy = response.status == 408 || response.status == 429 || response.status >= 500;
  if (code == CURLE_OK && !busy) return true;
  pause_for(0ms, options);  // throws if the fetch was cancelled
  const std::string url = request.url.substr(0, request.url.find('?'));
  const std::chrono::seconds asked = pause_asked_by(response);
  std::string cause = code == CURLE_OK            ? fmt::format("the server answers {}", response.status)
                      : code == CURLE_WRITE_ERROR ? "the response is too long"
                                                  : curl_easy_strerror(code);
  if (asked > 0s) cause += fmt::format(", and asks for a pause of {} s", asked.count());
  if (failures + 1 >= options.attempts || !may_pass(code) || asked > options.max_wait)
    fail(ErrorKind::unavailable, "cannot {} {}: {}", request.body.empty() ? "fetch" : "send to", url, cause);
  if (asked > 1s) spdlog::warn("waiting for {}: {}", url, cause);
  pause_for(std::max<std::chrono::milliseconds>(asked, 200ms * (1 << failures)), options);
  return false;
}

}  // namespace

HttpResponse http_fetch(const HttpRequest& request, const FetchOptions& options) {
  for (int failures = 0;; ++failures) {
    Transfer transfer(request, options);
    if (settle(request, transfer.perform(), transfer.response, failures, options))
      return std::move(transfer.response);
  }
}

HttpResponse http_download(const HttpRequest& request, const std::filesystem::path& file, uint64_t size,
                           const FetchOptions& options, const std::function<void(uint64_t)>& on_progress) {
  uint64_t furthest = 0;
  for (int failures = 0;; ++failures) {
    std::ofstream out(file, std::ios::binary | std::ios::app);
    uint64_t have = out ? file_size(file) : 0;
    if (out && have >= size) return {.status = 200};

    HttpRequest ranged = request;
    if (have > 0) ranged.headers.push_back(fmt::format("Range: bytes={}-", have));
    bool first_part = true;
    Transfer transfer(ranged, options, [&](long status, std::string_view bytes) {
      if (std::exchange(first_part, false) && status != 206 && have > 0) {  // the server starts from the top
        out = std::ofstream(file, std::ios::binary | std::ios::trunc);
        have = 0;
      }
      if (bytes.size() > size - have) return false;
      on_progress(have += bytes.size());
      return out.write(bytes.data(), std::ssize(bytes)).good();
    });
    CURLcode code = out ? transfer.perform() : CURLE_WRITE_ERROR;
    if (!out.flush())
      fail(ErrorKind::unavailable, "cannot write {}: {}", file.string(), std::strerror(errno));
    if (code == CURLE_OK && transfer.response.ok() && have < size) code = CURLE_PARTIAL_FILE;
    if (have > furthest) failures = 0;
    furthest = std::max(furthest, have);
    if (settle(request, code, transfer.response, failures, options)) return std::move(transfer.response);
  }
}

std::string url_escape(std::string_view text, std::string_view keep) {
  std::string escaped;
  for (const char byte : text) {
    const bool plain = (byte > 0 && std::isalnum(byte)) ||
                       std::string_view("-._~").find(byte) != std::string_view::npos ||
                       keep.find(byte) != std::string_view::npos;
    escaped += plain ? std::string(1, byte) : fmt::format("%{:02X}", static_cast<uint8_t>(byte));
  }
  return escaped;
}

std::string url_unescape(std::string_view text) {
  int size = 0;
  const std::unique_ptr<char, decltype(&curl_free)> plain(
      curl_easy_unescape(nullptr, std::string(text).c_str(), static_cast<int>(text.size()), &size),
      curl_free);
  return {plain.get(), static_cast<size_t>(size)};
}

void pause_for(std::chrono::milliseconds time, const FetchOptions& options) {
  for (; time > 0ms && !is_cancelled(options); time -= 50ms) std::this_thread::sleep_for(50ms);
  if (is_cancelled(options)) fail(ErrorKind::unavailable, "the download was cancelled");
}

}  // namespace troupe::source
