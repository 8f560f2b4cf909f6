#include "bench/load/answer.h"

#include <algorithm>

#include "runtime/common/error.h"
#include "runtime/common/json.h"

namespace troupe::load {
namespace {

constexpr size_t kMaxLineBytes = 1 << 20;
constexpr size_t kMaxMessageBytes = 300;

SortedJson field(const SortedJson& object, const char* name) {
  return object.contains(name) ? object[name] : nullptr;
}

// Servers put it in error.message, error or message.
std::string error_message(std::string_view body) {
  SortedJson found = SortedJson::parse(body, nullptr, false);
  for (const char* name : {"error", "message"}) {
    if (found.contains(name)) found = field(found, name);
  }
  std::string message =
      (found.is_string() ? found.get<std::string>() : std::string(body)).substr(0, kMaxMessageBytes);
  std::ranges::replace_if(
      message, [](uint8_t byte) { return byte < 0x20; }, ' ');
  return message;
}

}  // namespace

void Answer::receive(std::string_view bytes, double now) {
  while (!bytes.empty()) {
    const size_t end = bytes.find('\n');
    if (line_.size() < kMaxLineBytes) line_ += bytes.substr(0, end);
    if (end == std::string_view::npos) return;
    bytes.remove_prefix(end + 1);
    if (line_.starts_with("data:")) {
      read_event(std::string_view(line_).substr(5), now);
    } else if (other_text_.size() < 10 * kMaxMessageBytes) {
      other_text_ += line_.substr(0, 10 * kMaxMessageBytes);
    }
    line_.clear();
  }
}

void Answer::read_event(std::string_view data, double now) {
  if (data.starts_with(" [DONE]") || data.starts_with("[DONE]")) {
    complete_ = true;
    return;
  }
  try {
    const SortedJson event = parse_sorted_json(data, "an event");
    if (!field(event, "error").is_null()) error = error_message(data);
    if (const SortedJson usage = field(event, "usage"); usage.is_object()) {
      counted_input_ = usage.at("prompt_tokens");
      counted_output_ = usage.at("completion_tokens");
    }
    if (!event.contains("choices") || event["choices"].empty()) return;
    const SortedJson& choice = event["choices"].at(0);
    const bool last = !field(choice, "finish_reason").is_null();
    complete_ |= last;
    // A token may have no text, but a last chunk without text only says that it is the last.
    if (!last || field(choice, "text") != SortedJson("") || chunk_times.empty()) chunk_times.push_back(now);
  } catch (const std::exception&) {
    error = "an event is malformed";
  }
}

void Answer::finish(long status, std::string_view failure, double now) {
  receive("\n", now);
  ended = now;
  if (status != 0 && status != 200) {
    error = fmt::format("HTTP {}: {}", status, error_message(other_text_));
  } else if (error.empty() && !failure.empty()) {
    error = failure;
  } else if (error.empty() && (!complete_ || chunk_times.empty())) {
    error = "the stream ended before the answer did";
  }
}

std::vector<std::string> read_model_names(std::string_view body) {
  std::vector<std::string> names;
  for (const SortedJson& model : field(parse_sorted_json(body, "the list of models"), "data")) {
    if (field(model, "id").is_string()) names.push_back(model["id"]);
  }
  return names;
}

}  // namespace troupe::load
