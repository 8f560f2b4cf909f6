#pragma once

// The small grammars inside a request: URLs, route patterns and multipart forms.

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace troupe::http {

// Removes and returns what stands before `separator`, and removes the separator too.
std::string_view take_until(std::string_view& text, std::string_view separator);

using Parameters = std::map<std::string, std::string, std::less<>>;

struct Url {
  std::string path;
  Parameters query;
};

// Throws a Problem if a percent sign is not followed by two hexadecimal digits.
Url parse_url(std::string_view target);

// Matches "/v1/models/{name}". A parameter may hold slashes, as the names of models do.
std::optional<Parameters> match_path(std::string_view pattern, std::string_view path);

bool equal_ignoring_case(std::string_view a, std::string_view b);

inline constexpr size_t kMaxFormParts = 256;

struct FormPart {
  std::string_view name;
  std::string_view filename;  // without folders; empty if the part is not a file
  std::string_view content;
};

bool is_multipart(std::string_view content_type);
// The parts point into `body`. Throws a Problem if it is malformed.
std::vector<FormPart> parse_multipart(std::string_view content_type, std::string_view body);

// A user's text, cut short enough to quote in a message.
std::string excerpt(std::string_view text);

}  // namespace troupe::http
