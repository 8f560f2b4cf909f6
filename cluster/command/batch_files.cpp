#include "cluster/command/batch_files.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>

#include <cstring>
#include <unordered_map>

#include "cluster/config/values.h"
#include "cluster/http/encodings.h"
#include "cluster/http/fields.h"
#include "runtime/common/error.h"
#include "runtime/common/letter_case.h"
#include "runtime/common/printable.h"
#include "runtime/common/sha256.h"

namespace troupe {
namespace {

constexpr std::string_view kBatchRoutes[] = {"/v1/chat/completions", "/v1/completions", "/v1/responses",
                                             "/v1/messages",         "/v1/embeddings",  "/classify"};
constexpr std::string_view kOutputStart = R"({"id":"batch_req_)";
constexpr std::string_view kAnswerEnd = R"("error":null})";
constexpr size_t kIdDigits = 32;

std::string_view without_blanks(std::string_view text) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  constexpr std::string_view kBlanks = " \t\r\n\x1A";  // the last ends a file on DOS
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(kBlanks)));
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

// Azure's files leave out /v1, and some have the whole URL.
std::string batch_route(const Json& url) {
  std::string path = url.is_string() ? ascii_lower(without_blanks(url.get<std::string>())) : "";
  if (const size_t scheme = path.find("://"); scheme != std::string::npos)
    path.erase(0, path.find('/', scheme + 3));
  if (!path.starts_with('/')) path.insert(0, "/");
  if (path.ends_with('/')) path.pop_back();
  for (const std::string_view route : kBatchRoutes) {
    if (route == path || route == "/v1" + path) return std::string(route);
  }
  refuse("url must be one of {}", fmt::join(kBatchRoutes, ", "));
}

std::vector<size_t> prompt_blocks(const Json& body) {
  constexpr size_t kBlockBytes = 64;
  std::string prompt;
  for (const char* key : {"tools", "system", "instructions", "messages", "prompt", "input"}) {
    if (body.contains(key)) prompt += body[key].dump();
  }
  std::vector<size_t> blocks;
  for (size_t at = 0; at + kBlockBytes <= prompt.size(); at += kBlockBytes)
    blocks.push_back(std::hash<std::string_view>()(std::string_view(prompt).substr(at, kBlockBytes)));
  return blocks;
}

void read_batch_line(BatchLine& line) {
  Json request = parse_json(line.text, "it");
  if (!request.is_object()) refuse("it is not a JSON object");
  const Json custom_id = request.value("custom_id", Json());
  if (custom_id.is_string() || custom_id.is_number_integer()) line.custom_id = custom_id.dump();
  for (const auto& field : request.items()) {
    const std::string& key = field.key();
    if (key != "custom_id" && key != "method" && key != "url" && key != "body")
      refuse("'{}' is not known; a line has custom_id, method, url and body", printable(key));
  }
  if (line.custom_id == "null") refuse("custom_id must be a string or a whole number");
  const Json method = request.value("method", Json());
  if (!method.is_null() &&
      (!method.is_string() || ascii_lower(without_blanks(method.get<std::string>())) != "post"))
    refuse("method must be POST");
  line.url = batch_route(request["url"]);
  const Json& body = request["body"];
  if (!body.is_object()) refuse("body must be a JSON object");
  if (body.value("stream", Json()) == true) refuse("stream must be false in a batch");
  if (body.contains("model") && body["model"].is_string()) line.model = body["model"].get<std::string>();
  line.prefix = prompt_blocks(body);
  line.id = sha256_hex(line.custom_id + line.url + SortedJson(body).dump()).substr(0, kIdDigits);
}

// Mistakes that would fail every line.
void check_batch_form(std::string_view text, const std::string& file_name) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF") ||
      text.substr(0, 2).find('\0') != text.npos)
    refuse("{} is saved as UTF-16; save it as UTF-8", file_name);
  if (text.starts_with("\x1F\x8B")) refuse("{} is compressed; unpack it with gunzip", file_name);
  text = without_blanks(text);
  if (text.starts_with('[') && text.ends_with(']'))
    refuse("{} is a JSON list, not one object on each line; `jq -c '.[]'` makes it so", file_name);
  if (without_blanks(text.substr(0, text.find_first_of("\r\n"))) == "{" && text.find("\n}") != text.npos)
    refuse("{} spreads an object over several lines; `jq -c .` puts each on one", file_name);
}

}  // namespace

std::string BatchLine::error(const std::string& code, const std::string& message) const {
  return http::dump(
      {{"code", code}, {"message", fmt::format("line {}: {}", number, message)}, {"line", number}});
}

std::string BatchLine::body() const { return parse_json(text, "it").at("body").dump(); }

std::vector<BatchLine> read_batch(std::string_view text, const std::string& file_name) {
  check_batch_form(text, file_name);
  const std::string_view line_end = text.find('\n') == text.npos ? "\r" : "\n";
  std::vector<BatchLine> lines;
  std::unordered_map<std::string, size_t> numbers;  // by custom_id
  for (size_t number = 1; !text.empty(); ++number) {
    BatchLine line{number, without_blanks(http::take_until(text, line_end))};
    if (line.text.empty()) continue;
    try {
      read_batch_line(line);
      if (const auto [first, added] = numbers.emplace(line.custom_id, number); !added)
        refuse("line {} has the same custom_id", first->second);
    } catch (const Error& error) {
      line.fault = error.what();
      constexpr std::string_view kParsersLine = "line 1, ";  // the JSON parser saw this line alone
      if (const size_t at = line.fault.find(kParsersLine); at != std::string::npos)
        line.fault.erase(at, kParsersLine.size());
      line.id = fmt::format("line_{}", number);
    }
    lines.push_back(std::move(line));
  }
  if (lines.empty()) refuse("{} is empty", file_name);
  std::ranges::stable_sort(lines, {},
                           [](const BatchLine& line) { return std::tie(line.model, line.prefix); });
  return lines;
}

BatchOutput::BatchOutput(const std::filesystem::path& path, const std::vector<BatchLine>& lines)
    : path_(path) {
  open(path, O_APPEND);
  if (std::filesystem::is_regular_file(path)) take_up(lines);
}

void BatchOutput::open(const std::filesystem::path& path, int flags) {
  Descriptor file(::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | flags, 0666));
  if (!file) fail(ErrorKind::unavailable, "cannot write {}: {}", path.string(), std::strerror(errno));
  if (std::filesystem::is_regular_file(path) && flock(file.get(), LOCK_EX | LOCK_NB) != 0 &&
      errno == EWOULDBLOCK)
    fail(ErrorKind::conflict, "another batch is writing {}", path_.string());
  file_ = std::move(file);
}

void BatchOutput::write(std::string_view bytes) const {
  if (!write_all(file_, bytes))
    fail(ErrorKind::unavailable, "cannot write {}: {}", path_.string(), std::strerror(errno));
}

void BatchOutput::take_up(const std::vector<BatchLine>& lines) {
  std::unordered_set<std::string_view> ids;
  for (const BatchLine& line : lines) ids.insert(line.id);
  const MappedFile earlier(path_);
  std::vector<std::string_view> kept;
  size_t kept_bytes = 0;
  size_t number = 0;
  for (std::string_view rest = earlier.bytes(); !rest.empty();) {
    const std::string_view text = without_blanks(http::take_until(rest, "\n"));
    ++number;
    // A kill leaves part of a line, and a power cut may leave zeros.
    if (kOutputStart.starts_with(text) || (!kept.empty() && text.starts_with('\0'))) continue;
    if (!text.starts_with(kOutputStart))
      refuse("line {} of {} is not a batch's output; give another --output", number, path_.string());
    if (!text.ends_with(kAnswerEnd) || text.find('\0') != text.npos) continue;
    const std::string_view id = text.substr(kOutputStart.size(), kIdDigits);
    if (!ids.contains(id)) {
      refuse("line {} of {} answers a request that the input doesn't have; give another --output", number,
             path_.string());
    }
    if (!answered_.emplace(id).second) continue;
    kept.push_back(text);
    kept_bytes += text.size() + 1;
  }
  if (kept_bytes == earlier.bytes().size()) return;

  // Through a copy, so that a kill meanwhile loses nothing.
  const std::filesystem::path real = std::filesystem::canonical(path_);
  const std::filesystem::path copy =
      real.parent_path() / fmt::format(".{}.resuming", real.filename().string());
  const Descriptor still_locked = std::move(file_);
  open(copy, O_TRUNC);
  std::filesystem::permissions(copy, std::filesystem::status(real).permissions());
  for (const std::string_view text : kept) write(fmt::format("{}\n", text));
  sync();
  std::filesystem::rename(copy, real);
}

void BatchOutput::add(const BatchLine& line, std::string_view response, std::string_view error) {
  write(fmt::format(R"({}{}","custom_id":{},"response":{},"error":{}}})"
                    "\n",
                    kOutputStart, line.id, line.custom_id, response, error));
}

void BatchOutput::sync() const {
  if (fsync(file_.get()) != 0 && errno != EINVAL)
    fail(ErrorKind::unavailable, "cannot write {}: {}", path_.string(), std::strerror(errno));
}

}  // namespace troupe
