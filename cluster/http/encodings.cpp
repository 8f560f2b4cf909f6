#include "cluster/http/encodings.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>

#include "cluster/http/problem.h"

namespace troupe::http {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

std::string percent_decode(std::string_view text, char plus) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '%') {
      decoded += text[i] == '+' ? plus : text[i];
      continue;
    }
    uint8_t byte = 0;
    const char* digits = text.data() + i + 1;
    if (text.size() - i < 3 || std::from_chars(digits, digits + 2, byte, 16).ptr != digits + 2) {
      throw Problem(400, "the URL has a % that is not followed by two hexadecimal digits");
    }
    decoded += static_cast<char>(byte);
    i += 2;
  }
  return decoded;
}

// The value of `name` in a header such as: form-data; name="file"; filename="a.json"
std::string_view header_attribute(std::string_view header, std::string_view name) {
  take_until(header, ";");
  while (!header.empty()) {
    header.remove_prefix(std::min(header.find_first_not_of("; \t"), header.size()));
    const std::string_view key = take_until(header, "=");
    const bool quoted = header.starts_with('"');
    header.remove_prefix(quoted ? 1 : 0);
    const std::string_view value = take_until(header, quoted ? "\"" : ";");
    if (equal_ignoring_case(key, name)) return value;
  }
  return {};
}

FormPart parse_form_part(std::string_view text) {
  constexpr size_t kMaxHeaderBytes = 4096;
  std::string_view headers = take_until(text, "\r\n\r\n");
  if (headers.size() > kMaxHeaderBytes) {
    throw Problem(400, fmt::format("a part of the form may have {} bytes of headers", kMaxHeaderBytes));
  }
  while (!headers.empty()) {
    std::string_view line = take_until(headers, "\r\n");
    if (!equal_ignoring_case(take_until(line, ":"), "content-disposition")) continue;
    const std::string_view path = header_attribute(line, "filename");
    return {header_attribute(line, "name"), path.substr(path.find_last_of("/\\") + 1), text};
  }
  throw Problem(400, "a part of the form has no Content-Disposition");
}

}  // namespace

std::string_view take_until(std::string_view& text, std::string_view separator) {
  const size_t found = text.find(separator);
  const std::string_view before = text.substr(0, found);
  text.remove_prefix(found == kNowhere ? text.size() : found + separator.size());
  return before;
}

Url parse_url(std::string_view target) {
  Url url{percent_decode(take_until(target, "?"), '+')};
  while (!target.empty()) {
    std::string_view pair = take_until(target, "&");
    const std::string name = percent_decode(take_until(pair, "="), ' ');
    url.query[name] = percent_decode(pair, ' ');
  }
  return url;
}

std::optional<Parameters> match_path(std::string_view pattern, std::string_view path) {
  const std::string_view prefix = take_until(pattern, "{");
  if (!path.starts_with(prefix)) return std::nullopt;
  path.remove_prefix(prefix.size());
  Parameters found;
  while (!pattern.empty()) {
    const std::string_view name = take_until(pattern, "}");
    const std::string_view after = take_until(pattern, "{");
    const size_t end = path.rfind(after);
    if (end == kNowhere || end == 0) return std::nullopt;
    found.emplace(name, path.substr(0, end));
    path.remove_prefix(end + after.size());
  }
  return path.empty() ? std::optional(found) : std::nullopt;
}

bool equal_ignoring_case(std::string_view a, std::string_view b) {
  return std::ranges::equal(
      a, b, [](unsigned char x, unsigned char y) { return std::tolower(x) == std::tolower(y); });
}

bool is_multipart(std::string_view content_type) {
  return equal_ignoring_case(take_until(content_type, ";"), "multipart/form-data");
}

std::vector<FormPart> parse_multipart(std::string_view content_type, std::string_view body) {
  constexpr size_t kMaxBoundary = 70;  // RFC 2046
  const std::string_view boundary = header_attribute(content_type, "boundary");
  if (boundary.empty() || boundary.size() > kMaxBoundary) {
    throw Problem(400, "the Content-Type of a form needs a boundary of 1 to 70 characters");
  }
  const std::string delimiter = fmt::format("\r\n--{}", boundary);
  take_until(body, std::string_view(delimiter).substr(2));
  std::vector<FormPart> parts;
  while (!body.starts_with("--")) {
    if (body.empty()) throw Problem(400, "the form ends before its closing boundary");
    if (parts.size() == kMaxFormParts)
      throw Problem(400, fmt::format("a form may have {} parts", kMaxFormParts));
    parts.push_back(parse_form_part(take_until(body, delimiter)));
  }
  return parts;
}

std::string excerpt(std::string_view text) {
  constexpr size_t kMaxBytes = 200;
  return text.size() <= kMaxBytes ? std::string(text) : fmt::format("{}...", text.substr(0, kMaxBytes));
}

}  // namespace troupe::http
