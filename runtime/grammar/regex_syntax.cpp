#include "runtime/grammar/regex_syntax.h"

#include <charconv>

#include "runtime/common/error.h"
#include "runtime/text/unicode/unicode.h"

namespace troupe::grammar {
namespace {

Reading opposite(Reading reading) { return reading == Reading::narrow ? Reading::wide : Reading::narrow; }

// The characters that \d, \w or \s matches.
Characters named_class(char32_t letter, Reading reading) {
  Characters set = {{'0', '9'}};
  if (letter == 'w') set.insert(set.end(), {{'A', 'Z'}, {'_', '_'}, {'a', 'z'}});
  if (letter == 's') set = {{'\t', '\r'}, {' ', ' '}};
  if (reading == Reading::narrow) return set;
  if (letter != 's') {
    set.push_back({0x80, kLastCharacter});
    return set;
  }
  set.insert(set.end(), {{0x1C, 0x1F}, {0x2000, 0x200A}, {0x2028, 0x2029}});
  for (const char32_t space : {0x85, 0xA0, 0x1680, 0x202F, 0x205F, 0x3000, 0xFEFF})
    set.push_back({space, space});
  return sorted(std::move(set));
}

class RegexParser {
 public:
  RegexParser(std::string_view pattern, Reading reading) : rest_(pattern), reading_(reading) {}

  Regex parse() {
    Regex regex;
    if (rest_.starts_with("^(?=") || rest_.starts_with("^(?!")) {
      take("^");
      for (bool wanted; (wanted = take("(?=")) || take("(?!");) {
        const Reading outer = std::exchange(reading_, wanted ? reading_ : opposite(reading_));
        regex.lookaheads.emplace_back(wanted, group());
        reading_ = outer;
      }
      regex.body.parts = {{Kind::start}, sequence()};
      if (rest_.starts_with('|')) refuse("a look-ahead in one of several alternatives is not supported");
    } else {
      regex.body = choice();
    }
    if (!rest_.empty()) refuse("a ) has no (");
    return regex;
  }

 private:
  using Kind = RegexNode::Kind;

  bool take(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  char32_t next() {
    if (rest_.empty()) refuse("it ends too soon");
    size_t length = 0;
    const char32_t character = unicode::next(rest_, length);
    rest_.remove_prefix(length);
    return character;
  }

  RegexNode choice() {
    const Descent descent;
    RegexNode node{Kind::choice};
    do {
      node.parts.push_back(sequence());
    } while (take("|"));
    return node;
  }

  RegexNode group() {
    RegexNode node = choice();
    if (!take(")")) refuse("a ( has no )");
    return node;
  }

  RegexNode sequence() {
    RegexNode node;
    spend(30);
    while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')') {
      spend(40);
      if (quantifier()) refuse("a quantifier has nothing to repeat, or follows another");
      RegexNode part = atom();
      if (std::optional<RegexNode> repeat = quantifier()) {
        repeat->parts.push_back(std::move(part));
        part = std::move(*repeat);
        take("?");  // lazy or not, it matches the same texts
      }
      node.parts.push_back(std::move(part));
    }
    return node;
  }

  std::optional<int> number() {
    unsigned value = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    if (end == rest_.data()) return std::nullopt;
    if (error != std::errc() || value > 1 << 20) refuse("a count of repeats is too large");
    rest_.remove_prefix(end - rest_.data());
    return value;
  }

  std::optional<RegexNode> quantifier() {
    if (take("*")) return RegexNode{Kind::repeat};
    if (take("+")) return RegexNode{.kind = Kind::repeat, .least = 1};
    if (take("?")) return RegexNode{.kind = Kind::repeat, .most = 1};
    const std::string_view before = rest_;
    if (!take("{")) return std::nullopt;
    const std::optional<int> least = number(), most = take(",") ? number() : least;
    if (take("}") && (least || most)) {
      if (!least) refuse("{{,n}} means two things; write {{0,n}}");
      if (most && most < least) refuse("a count of repeats runs backwards");
      return RegexNode{.kind = Kind::repeat, .least = *least, .most = most};
    }
    rest_ = before;
    return std::nullopt;
  }

  RegexNode atom() {
    if (take("^") || take("\\A")) return {Kind::start};
    if (reading_ == Reading::wide && take("$")) {
      // Python's also matches before a last line break.
      const RegexNode line_break{Kind::characters, {{'\n', '\n'}}};
      return {.parts = {{.kind = Kind::repeat, .parts = {line_break}, .most = 1}, {Kind::end}}};
    }
    if (take("$") || take("\\Z") || take("\\z")) return {Kind::end};
    if (take("[")) return {Kind::characters, bracket()};
    if (take(".")) {
      const Characters line_ends = {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}};
      return {Kind::characters,
              complement(reading_ == Reading::narrow ? line_ends : Characters{{'\n', '\n'}})};
    }
    if (!take("(")) return {Kind::characters, single(reading_)};
    for (const char* opening : {"?=", "?!", "?<=", "?<!"}) {
      if (take(opening))
        refuse("({} is not supported; only a look-ahead straight after a leading ^ is", opening);
    }
    if (take("?<") || take("?P<")) {
      while (next() != '>') spend(1);
    } else if (!take("?:") && take("?")) {
      refuse("flags and special groups, which begin with (?, are not supported");
    }
    return group();
  }

  Characters bracket() {
    const bool negated = take("^");
    if (rest_.starts_with(']')) refuse("[] means two things; write \\] for a bracket");
    const Reading reading = negated ? opposite(reading_) : reading_;
    const auto is_one = [](const Characters& set) { return set.size() == 1 && set[0].first == set[0].last; };
    Characters all;
    while (!take("]")) {
      if (rest_.starts_with("[:")) refuse("classes such as [:alpha:] are not supported");
      Characters set = single(reading);
      if (is_one(set) && !rest_.starts_with("-]") && take("-")) {
        const Characters upper = single(reading);
        if (!is_one(upper) || upper[0].last < set[0].first) refuse("a range of characters is malformed");
        set[0].last = upper[0].last;
      }
      spend(10 * std::ssize(set));
      all.insert(all.end(), set.begin(), set.end());
    }
    all = sorted(std::move(all));
    return negated ? complement(all) : all;
  }

  // A character, or an escape.
  Characters single(Reading reading) {
    const bool escaped = take("\\");
    char32_t character = next();
    if (escaped && character < 0x80 && std::isalnum(static_cast<int>(character))) {
      const char letter = static_cast<char>(character);
      if (std::string_view("dws").find(letter) != std::string_view::npos) return named_class(letter, reading);
      if (std::string_view("DWS").find(letter) != std::string_view::npos)
        return complement(named_class(std::tolower(letter), opposite(reading)));
      if (const size_t control = std::string_view("tnvfr").find(letter); control != std::string_view::npos) {
        character = '\t' + control;
      } else if (letter == 'x' || letter == 'u') {
        character = hexadecimal(letter == 'x' ? 2 : 4);
      } else {
        refuse("\\{} is not supported", letter);
      }
    }
    return {{character, character}};
  }

  char32_t hexadecimal(size_t digits) {
    uint32_t value = 0;
    const char* first = rest_.data();
    if (rest_.size() < digits || std::from_chars(first, first + digits, value, 16).ptr != first + digits)
      refuse("an escape needs {} hexadecimal digits", digits);
    rest_.remove_prefix(digits);
    return value;
  }

  std::string_view rest_;
  Reading reading_;
};

}  // namespace

Regex parse_regex(std::string_view pattern, Reading reading) { return RegexParser(pattern, reading).parse(); }

}  // namespace troupe::grammar
