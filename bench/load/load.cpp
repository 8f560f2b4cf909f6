#include "bench/load/load.h"

#include <curl/curl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <functional>
#include <memory>

#include "bench/load/answer.h"
#include "runtime/common/error.h"

namespace troupe::load {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kDefaultConcurrency = 16;
constexpr size_t kDefaultConcurrencyWithRate = 4096;
constexpr double kLongestWaitSeconds = 0.1;
constexpr size_t kMaxModelListBytes = 256 << 20;

bool cancelled(const Options& options) { return options.cancel != nullptr && *options.cancel; }

// One HTTP request. With a body, it is a POST.
class Call {
 public:
  Call(const Options& options, std::string_view route, const std::string& body,
       std::function<void(std::string_view)> sink)
      : sink_(std::move(sink)) {
    std::string_view base = options.url;
    if (base.ends_with('/')) base.remove_suffix(1);
    if (base.ends_with("/v1")) base.remove_suffix(3);
    add_header("Content-Type: application/json");
    add_header("Expect:");
    if (!options.api_key.empty()) add_header("Authorization: Bearer " + options.api_key);
    curl_easy_setopt(handle(), CURLOPT_URL, fmt::format("{}/v1/{}", base, route).c_str());
    curl_easy_setopt(handle(), CURLOPT_PROTOCOLS_STR, "http,https");
    curl_easy_setopt(handle(), CURLOPT_HTTPHEADER, headers_.get());
    curl_easy_setopt(handle(), CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(handle(), CURLOPT_TIMEOUT, static_cast<long>(options.timeout.count()));
    curl_easy_setopt(handle(), CURLOPT_WRITEFUNCTION, on_data);
    curl_easy_setopt(handle(), CURLOPT_WRITEDATA, &sink_);
    if (const char* bundle = std::getenv("SSL_CERT_FILE")) curl_easy_setopt(handle(), CURLOPT_CAINFO, bundle);
    if (!body.empty()) curl_easy_setopt(handle(), CURLOPT_COPYPOSTFIELDS, body.c_str());
  }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  CURL* handle() const { return curl_.get(); }
  long status() const {
    long status = 0;
    curl_easy_getinfo(handle(), CURLINFO_RESPONSE_CODE, &status);
    return status;
  }

 private:
  void add_header(const std::string& header) {
    if (header.find_first_of("\r\n") != std::string::npos) refuse("the API key holds a line break");
    headers_.reset(curl_slist_append(headers_.release(), header.c_str()));
  }
  static size_t on_data(char* data, size_t, size_t size, void* sink) {
    (*static_cast<decltype(sink_)*>(sink))({data, size});
    return size;
  }

  std::function<void(std::string_view)> sink_;
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers_{nullptr, curl_slist_free_all};
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> curl_{curl_easy_init(), curl_easy_cleanup};
};

std::vector<std::string> list_models(const Options& options) {
  std::string body;
  const Call call(options, "models", "", [&](std::string_view bytes) {
    if (body.size() < kMaxModelListBytes) body += bytes;
  });
  const curl_xferinfo_callback give_up = [](void* state, auto...) -> int {
    return cancelled(*static_cast<const Options*>(state));
  };
  curl_easy_setopt(call.handle(), CURLOPT_XFERINFOFUNCTION, give_up);
  curl_easy_setopt(call.handle(), CURLOPT_XFERINFODATA, &options);
  curl_easy_setopt(call.handle(), CURLOPT_NOPROGRESS, 0L);
  const CURLcode code = curl_easy_perform(call.handle());
  if (code != CURLE_OK || call.status() != 200) {
    fail(ErrorKind::unavailable, "cannot list the models of {}: {}", options.url,
         code != CURLE_OK ? curl_easy_strerror(code) : fmt::format("HTTP {}", call.status()));
  }
  return read_model_names(body);
}

void allow_many_connections() {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

class Runner {
 public:
  explicit Runner(const Options& options) : options_(options), plan_(plan_requests(options)) {
    const size_t usual = options.rate > 0 ? kDefaultConcurrencyWithRate : kDefaultConcurrency;
    concurrency_ = options.concurrency > 0 ? options.concurrency : usual;
  }

  Report run() {
    while (finished_.size() < plan_.size() && !cancelled(options_)) {
      while (seconds_to_next() <= 0) send(plan_[sent_++]);
      const double wait = std::clamp(seconds_to_next(), 0.0, kLongestWaitSeconds);
      curl_multi_poll(multi_.get(), nullptr, 0, static_cast<int>(std::ceil(1e3 * wait)), nullptr);
      int ignored = 0;
      curl_multi_perform(multi_.get(), &ignored);
      while (const CURLMsg* message = curl_multi_info_read(multi_.get(), &ignored)) {
        collect(message->easy_handle, message->data.result);
      }
      if (options_.progress) show_progress();
    }
    if (terminal_ && shown_ > 0) std::fputs("\r\033[K", stderr);
    return summarize(finished_, now());
  }

 private:
  struct Stream {
    Answer answer;
    Call call;

    Stream(const Runner& runner, const PlannedRequest& request)
        : answer(request, runner.options_.rate > 0 ? request.arrival : runner.now()),
          call(runner.options_, "completions", request_body(runner.options_, request),
               [this, &runner](std::string_view bytes) { answer.receive(bytes, runner.now()); }) {}
  };

  double now() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

  double seconds_to_next() const {
    return sent_ < plan_.size() && streams_.size() < concurrency_ ? plan_[sent_].arrival - now() : INFINITY;
  }

  void send(const PlannedRequest& request) {
    auto stream = std::make_unique<Stream>(*this, request);
    CURL* handle = stream->call.handle();
    streams_[handle] = std::move(stream);
    curl_multi_add_handle(multi_.get(), handle);
  }

  void collect(CURL* handle, CURLcode code) {
    Stream& stream = *streams_.at(handle);
    stream.answer.finish(stream.call.status(), code == CURLE_OK ? "" : curl_easy_strerror(code), now());
    failed_ += !stream.answer.error.empty();
    finished_.push_back(std::move(stream.answer));
    curl_multi_remove_handle(multi_.get(), handle);
    streams_.erase(handle);
  }

  void show_progress() {
    if (now() < shown_ + (terminal_ ? 0.25 : 5)) return;
    shown_ = now();
    const std::string line = fmt::format("{}{:.0f} s: {} of {} requests done, {} in flight, {} failed{}",
                                         terminal_ ? "\r\033[K" : "", shown_, finished_.size(), plan_.size(),
                                         streams_.size(), failed_, terminal_ ? "" : "\n");
    std::fputs(line.c_str(), stderr);
  }

  const Options& options_;
  std::vector<PlannedRequest> plan_;
  size_t concurrency_;
  size_t sent_ = 0;
  int failed_ = 0;
  std::unique_ptr<CURLM, decltype(&curl_multi_cleanup)> multi_{curl_multi_init(), curl_multi_cleanup};
  std::map<CURL*, std::unique_ptr<Stream>> streams_;
  std::vector<Answer> finished_;
  bool terminal_ = isatty(STDERR_FILENO);
  double shown_ = 0;
  Clock::time_point start_ = Clock::now();
};

}  // namespace

Report run(const Options& options) {
  Options complete = options;
  if (complete.models.empty()) complete.models = list_models(options);
  allow_many_connections();
  return Runner(complete).run();
}

}  // namespace troupe::load
