#include "runtime/source/aws_replies.h"

#include <charconv>
#include <cstring>
#include <ctime>

#include "runtime/text/unicode/unicode.h"

namespace troupe::source {
namespace {

char32_t entity_character(std::string_view name) {
  for (const auto& [known, character] :
       {std::pair{"amp", '&'}, {"lt", '<'}, {"gt", '>'}, {"quot", '"'}, {"apos", '\''}}) {
    if (name == known) return character;
  }
  uint32_t number = '?';
  const bool hex = name.starts_with("#x");
  if (name.starts_with('#')) std::from_chars(name.begin() + 1 + hex, name.end(), number, hex ? 16 : 10);
  return number;
}

}  // namespace

std::string_view next_element(std::string_view& xml, const std::string& tag) {
  const size_t open = xml.find("<" + tag + ">");
  const size_t close = xml.find("</" + tag + ">", open);
  if (close == std::string_view::npos) return xml = {};
  const size_t begin = open + tag.size() + 2;
  const std::string_view content = xml.substr(begin, close - begin);
  xml.remove_prefix(close);
  return content;
}

std::string element_text(std::string_view xml, const std::string& tag) {
  std::string_view rest = next_element(xml, tag);
  std::string text;
  for (size_t begin = 0, end = 0; (end = rest.find(';', begin = rest.find('&'))) != std::string_view::npos;) {
    text += rest.substr(0, begin);
    unicode::append(text, entity_character(rest.substr(begin + 1, end - begin - 1)));
    rest.remove_prefix(end + 1);
  }
  return text.append(rest);
}

std::string cause_of(const HttpResponse& response) {
  const std::string code = url_escape(element_text(response.body, "Code").substr(0, 100));
  return std::to_string(response.status) + (code.empty() ? "" : " " + code);
}

std::chrono::system_clock::time_point parse_timestamp(const std::string& text) {
  std::tm time{};
  std::tm zone{};
  const char* rest = strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &time);
  if (!rest || time.tm_year < 70 || time.tm_year > 300) return {};
  strptime(rest + std::strspn(rest, ".0123456789"), "%z", &zone);
  return std::chrono::system_clock::from_time_t(timegm(&time) - zone.tm_gmtoff);
}

}  // namespace troupe::source
