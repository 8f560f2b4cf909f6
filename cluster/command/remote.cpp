#include "cluster/command/remote.h"

#include <curl/curl.h>

#include <memory>

#include "runtime/common/error.h"
#include "runtime/source/http.h"

namespace troupe {
namespace {

constexpr size_t kMaxReplyBytes = size_t{1} << 30;

std::string form_value(const Json& value) {
  return value.is_string() ? value.get<std::string>() : value.dump();
}

class RemoteCall {
 public:
  RemoteCall(std::string url, const std::string& api_key) : url_(std::move(url)) {
    set(CURLOPT_URL, url_.c_str());
    set(CURLOPT_PROTOCOLS_STR, "http,https");
    set(CURLOPT_CONNECTTIMEOUT, 30L);
    set(CURLOPT_TCP_KEEPALIVE, 1L);  // an import may take long, so there is no other limit on time
    if (const char* bundle = std::getenv("SSL_CERT_FILE")) set(CURLOPT_CAINFO, bundle);
    if (!api_key.empty()) add_header("Authorization: Bearer " + api_key);
  }

  template <class Value>
  void set(CURLoption option, Value value) {
    curl_easy_setopt(handle(), option, value);
  }

  CURL* handle() const { return curl_.get(); }

  void add_header(const std::string& line) {
    headers_.reset(curl_slist_append(headers_.release(), line.c_str()));
  }

  Json perform() {
    const curl_write_callback keep = [](char* bytes, size_t, size_t count, void* text) -> size_t {
      return static_cast<std::string*>(text)->append(bytes, count).size() <= kMaxReplyBytes ? count : 0;
    };
    std::string text;
    set(CURLOPT_HTTPHEADER, headers_.get());
    set(CURLOPT_WRITEFUNCTION, keep);
    set(CURLOPT_WRITEDATA, &text);
    const CURLcode code = curl_easy_perform(handle());
    if (code != CURLE_OK) fail(ErrorKind::unavailable, "{}: {}", url_, curl_easy_strerror(code));

    long status = 0;
    curl_easy_getinfo(handle(), CURLINFO_RESPONSE_CODE, &status);
    Json reply = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    if (status == 200 && reply.is_object()) return reply;
    const Json::json_pointer message("/error/message");
    if (!reply.contains(message))
      fail(ErrorKind::unavailable, "{} answers {}, and not as Troupe does", url_, status);
    refuse("{} (HTTP {}){}", form_value(reply.at(message)), status,
           status == 401 ? "; give --api-key or set TROUPE_API_KEY" : "");
  }

 private:
  std::string url_;
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers_{nullptr, curl_slist_free_all};
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> curl_{curl_easy_init(), curl_easy_cleanup};
};

}  // namespace

Remote::Remote(std::string url, std::string api_key) : url_(std::move(url)), api_key_(std::move(api_key)) {
  if (api_key_.find_first_of("\r\n") != std::string::npos) refuse("the API key has a line break in it");
  if (url_.ends_with('/')) url_.pop_back();
  url_ += url_.ends_with("/v1") ? "/" : "/v1/";
}

std::string Remote::escape(const std::string& text) { return source::url_escape(text); }

Json Remote::get(const std::string& route, const Json& parameters) const {
  std::string query;
  for (const auto& [name, value] : parameters.items()) {
    if (!value.is_null())
      query += fmt::format("{}{}={}", query.empty() ? '?' : '&', name, escape(form_value(value)));
  }
  return RemoteCall(url_ + route + query, api_key_).perform();
}

Json Remote::post(const std::string& route, const Json& body) const {
  const std::string text = body.dump();
  RemoteCall call(url_ + route, api_key_);
  call.add_header("Content-Type: application/json");
  call.set(CURLOPT_POSTFIELDS, text.c_str());
  return call.perform();
}

Json Remote::upload(const std::string& route, const Json& fields,
                    const std::vector<client::File>& files) const {
  RemoteCall call(url_ + route, api_key_);
  const std::unique_ptr<curl_mime, decltype(&curl_mime_free)> form(curl_mime_init(call.handle()),
                                                                   curl_mime_free);
  const auto add_part = [&](const std::string& name, const std::string& bytes) {
    curl_mimepart* part = curl_mime_addpart(form.get());
    curl_mime_name(part, name.c_str());
    curl_mime_data(part, bytes.data(), bytes.size());
    return part;
  };
  for (const auto& [name, value] : fields.items()) add_part(name, form_value(value));
  for (const client::File& file : files) curl_mime_filename(add_part("file", file.bytes), file.name.c_str());
  call.set(CURLOPT_MIMEPOST, form.get());
  return call.perform();
}

void Remote::remove(const std::string& route) const {
  RemoteCall call(url_ + route, api_key_);
  call.set(CURLOPT_CUSTOMREQUEST, "DELETE");
  call.perform();
}

}  // namespace troupe
