#include <curl/curl.h>
#include <fmt/format.h>

#include <atomic>
#include <mutex>

#include "runtime/common/base64.h"
#include "runtime/common/error.h"
#include "runtime/common/files.h"
#include "runtime/common/json.h"
#include "runtime/etcd/etcd.h"

namespace troupe::etcd {
namespace {

// Short, so that a lease can still be renewed at another member.
constexpr long kQuickCallMilliseconds = 1500;
// For what may be large, or wait for a busy disk.
constexpr long kSlowCallMilliseconds = 4000;

using Handle = std::unique_ptr<CURL, decltype(&curl_easy_cleanup)>;

// The gateway writes 64-bit numbers as text, and leaves out a 0.
int64_t number_in(const SortedJson& object, const char* key) { return std::stoll(object.value(key, "0")); }

class Gateway final : public Client {
 public:
  explicit Gateway(EtcdOptions options) : options_(std::move(options)) {
    for (const std::string& file : {options_.authority, options_.certificate, options_.key}) {
      if (!file.empty()) read_file(file, kMaxConfigBytes);
    }
  }

  std::vector<Entry> read(const Span& span, int limit) override {
    SortedJson question = to_json(span);
    question["limit"] = limit;
    SortedJson reply =
        call("kv/range", question, limit == 0 ? kQuickCallMilliseconds : kSlowCallMilliseconds);
    std::vector<Entry> entries;
    for (const SortedJson& each : reply["kvs"])
      entries.push_back({bytes_in(each, "key").substr(options_.prefix.size()), bytes_in(each, "value")});
    return entries;
  }

  bool change(const Change& change) override {
    SortedJson order = {{"compare", SortedJson::array()}, {"success", SortedJson::array()}};
    for (const Entry& condition : change.conditions) {
      SortedJson compare = {{"key", to_key(condition.key)}, {"result", "EQUAL"}};
      compare.update(condition.value.empty()
                         ? SortedJson{{"target", "CREATE"}, {"create_revision", "0"}}
                         : SortedJson{{"target", "VALUE"}, {"value", to_base64(condition.value)}});
      order["compare"].push_back(std::move(compare));
    }
    for (const Entry& put : change.puts) {
      order["success"].emplace_back()["request_put"] = {
          {"key", to_key(put.key)}, {"value", to_base64(put.value)}, {"lease", std::to_string(put.lease)}};
    }
    for (const Span& span : change.deletions)
      order["success"].emplace_back()["request_delete_range"] = to_json(span);
    return call("kv/txn", order, kSlowCallMilliseconds).value("succeeded", false);
  }

  int64_t grant_lease(std::chrono::seconds life) override {
    return number_in(call("lease/grant", {{"TTL", life.count()}}, kQuickCallMilliseconds), "ID");
  }

  bool renew_lease(int64_t lease) override {
    const SortedJson reply = call("lease/keepalive", {{"ID", std::to_string(lease)}}, kQuickCallMilliseconds);
    return number_in(reply.at("result"), "TTL") > 0;
  }

 private:
  std::string to_key(const std::string& key) const { return to_base64(options_.prefix + key); }
  SortedJson to_json(const Span& span) const {
    return {{"key", to_key(span.from)}, {"range_end", to_key(span.to)}};
  }

  static std::string bytes_in(const SortedJson& object, const char* key) {
    std::optional<std::string> bytes = decode_base64(object.value(key, ""));
    if (!bytes) fail(ErrorKind::unavailable, "etcd has sent a {} that is not in base64", key);
    return std::move(*bytes);
  }

  // Asks each member in turn, from the one that answered last.
  SortedJson call(const std::string& route, const SortedJson& question, long milliseconds) {
    const std::string body = question.dump();
    std::vector<std::string> causes;
    for (size_t tried = 0, first = favourite_; tried < options_.endpoints.size(); ++tried) {
      const size_t member = (first + tried) % options_.endpoints.size();
      try {
        SortedJson reply = post(options_.endpoints[member] + "/v3/" + route, body, milliseconds);
        favourite_ = member;
        return reply;
      } catch (const Error& error) {
        causes.push_back(options_.endpoints[member] + ": " + error.what());
      }
    }
    fail(ErrorKind::unavailable, "{}", fmt::join(causes, "; "));
  }

  SortedJson post(const std::string& url, const std::string& body, long milliseconds) {
    Handle handle = take_handle();
    std::string text;
    curl_easy_setopt(handle.get(), CURLOPT_URL, url.c_str());
    curl_easy_setopt(handle.get(), CURLOPT_POSTFIELDS, body.c_str());
    curl_easy_setopt(handle.get(), CURLOPT_TIMEOUT_MS, milliseconds);
    curl_easy_setopt(handle.get(), CURLOPT_WRITEDATA, &text);
    if (const CURLcode code = curl_easy_perform(handle.get()); code != CURLE_OK)
      fail(ErrorKind::unavailable, "{}", curl_easy_strerror(code));
    long status = 0;
    curl_easy_getinfo(handle.get(), CURLINFO_RESPONSE_CODE, &status);
    {
      const std::lock_guard lock(mutex_);
      idle_.push_back(std::move(handle));
    }

    SortedJson reply = SortedJson::parse(text, nullptr, /*allow_exceptions=*/false);
    if (!reply.is_object())
      fail(ErrorKind::unavailable, "it answers {}, and not as etcd's JSON gateway does", status);
    // A stream, such as a lease's renewal, has its error under status 200.
    if (status == 200 && !reply.contains("error")) return reply;
    const SortedJson& error = reply["error"].is_object() ? reply["error"] : reply;
    fail(ErrorKind::unavailable, "{}", error.value("message", fmt::format("it answers {}", status)));
  }

  // Each keeps its connections open.
  Handle take_handle() {
    const std::lock_guard lock(mutex_);
    if (!idle_.empty()) {
      Handle handle = std::move(idle_.back());
      idle_.pop_back();
      return handle;
    }
    Handle handle(curl_easy_init(), curl_easy_cleanup);
    const curl_write_callback keep = [](char* bytes, size_t, size_t count, void* text) {
      static_cast<std::string*>(text)->append(bytes, count);
      return count;
    };
    curl_easy_setopt(handle.get(), CURLOPT_WRITEFUNCTION, keep);
    curl_easy_setopt(handle.get(), CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(handle.get(), CURLOPT_NOPROXY, "*");
    curl_easy_setopt(handle.get(), CURLOPT_HTTP_VERSION, CURL_HTTP_VERSION_1_1);
    const auto set_file = [&](CURLoption option, const std::string& file) {
      if (!file.empty()) curl_easy_setopt(handle.get(), option, file.c_str());
    };
    set_file(CURLOPT_CAINFO, options_.authority);
    set_file(CURLOPT_SSLCERT, options_.certificate);
    set_file(CURLOPT_SSLKEY, options_.key);
    // Only the authority that is named, and not the system's beside it.
    if (!options_.authority.empty()) curl_easy_setopt(handle.get(), CURLOPT_CAPATH, nullptr);
    return handle;
  }

  const EtcdOptions options_;
  std::atomic<size_t> favourite_ = 0;
  std::mutex mutex_;
  std::vector<Handle> idle_;
};

}  // namespace

std::shared_ptr<Client> connect(const EtcdOptions& options) { return std::make_shared<Gateway>(options); }

}  // namespace troupe::etcd
