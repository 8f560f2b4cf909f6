#include "runtime/grammar/formats.h"

#include "runtime/common/error.h"
#include "runtime/grammar/regex.h"

namespace troupe::grammar {
namespace {

std::map<std::string, std::string> format_patterns() {
  const std::string leap = "(0[48]|[2468][048]|[13579][26])";
  const std::string day =
      R"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)";
  const std::string date =
      fmt::format(R"(([1-9]\d{{3}}-({0})|([1-9]\d{1}|([2468][048]|[13579][26])00)-02-29))", day, leap);
  const std::string minute = R"(([01]\d|2[0-3]):[0-5]\d)";
  const std::string time = minute + R"(:[0-5]\d(\.\d{1,9})?(Z|[-+])" + minute + ")";
  const std::string clock = R"(T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S))";
  const std::string byte = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  const std::string hex = "[0-9a-fA-F]";
  const std::string label = "[a-zA-Z0-9](-?[a-zA-Z0-9])*";
  const std::string host = label + R"((\.)" + label + ")*";
  const std::string word = R"([-\w!#$%&'*+/=?^`{|}~]+)";
  const std::string email = word + R"((\.)" + word + ")*@" + label + R"((\.)" + label + ")+";

  const auto url_part = [&](const char* more) {
    return fmt::format(R"(([-\w.~!$&'()*+,;={}]|%{}{{2}}))", more, hex);
  };
  const std::string path = "(/" + url_part(":@/") + "*)?";
  const std::string authority = "//(" + url_part(":") + "+@)?" + url_part("") + R"(*(:\d{1,5})?)" + path;
  const std::string rooted = "/(" + url_part(":@") + url_part(":@/") + "*)?";
  const std::string ending = R"((\?)" + url_part(":@/?") + "*)?(#" + url_part(":@/?") + "*)?";
  const std::string uri = "[a-zA-Z][-a-zA-Z0-9+.]*:(" + authority + "|" + rooted + "|" + url_part(":@") +
                          "+" + path + ")" + ending;
  const std::string reference =
      uri + "|(" + authority + "|" + rooted + "|" + url_part("@") + "+" + path + ")?" + ending;
  const std::string pointer = "(/([^~]|~[01])*)?";

  const auto groups = [&](int least, int most) {
    return fmt::format("{0}{{1,4}}(:{0}{{1,4}}){{{1},{2}}}", hex, least - 1, most - 1);
  };
  std::string ipv6 = groups(8, 8) + "|::(" + groups(1, 7) + ")?|" + groups(7, 7) + "::";
  for (int before = 1; before < 7; ++before)
    ipv6 += "|" + groups(before, before) + "::(" + groups(1, 7 - before) + ")?";

  return {{"date", date},
          {"time", time},
          {"date-time", date + "T" + time},
          {"duration", R"(P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)()" + clock + ")?|" + clock + R"(|\d+W))"},
          {"email", email},
          {"idn-email", email},
          {"hostname", host},
          {"idn-hostname", host},
          {"ipv4", byte + R"((\.)" + byte + "){3}"},
          {"ipv6", ipv6},
          {"uuid", fmt::format("{0}{{8}}(-{0}{{4}}){{3}}-{0}{{12}}", hex)},
          {"uri", uri},
          {"iri", uri},
          {"uri-reference", reference},
          {"iri-reference", reference},
          {"uri-template", R"(([-\w.~!$&()*+,;=:@/?#]|\{[+#./;?&]?\w+(,\w+)*\})*)"},
          {"json-pointer", pointer},
          {"relative-json-pointer", R"((0|[1-9]\d*)(#|)" + pointer + ")"}};
}

}  // namespace

std::optional<Automaton> format_texts(const std::string& name) {
  static const std::map<std::string, std::string> patterns = format_patterns();
  if (name == "regex") refuse("the format regex is not supported");
  const auto pattern = patterns.find(name);
  if (pattern == patterns.end()) return std::nullopt;
  Automaton texts = whole_match(pattern->second);
  // A label may have at most 63 characters. Limiting the whole name to that is simpler.
  if (name.ends_with("hostname")) texts = texts.with_length(1, 63);
  return texts;
}

}  // namespace troupe::grammar
