#include "runtime/grammar/numbers.h"

#include <fmt/format.h>

#include <array>
#include <charconv>
#include <cmath>

#include "runtime/grammar/regex.h"

namespace troupe::grammar {
namespace {

// The nearest number that is inside the bound. `inward` is 1 or -1.
long double closed_bound(const NumberBound& bound, bool whole, int inward) {
  if (whole) {
    const long double rounded = inward > 0 ? std::ceil(bound.value) : std::floor(bound.value);
    if (!bound.exclusive || rounded != bound.value) return rounded;
    return std::abs(rounded) < 1e19L ? rounded + inward : rounded + inward * std::abs(rounded) / 1e15L;
  }
  if (!bound.exclusive) return bound.value;
  // Readers round a number's text to a double, which must not land on the bound.
  const long double next = std::nextafter(static_cast<double>(bound.value), inward * HUGE_VAL);
  return bound.value == 0 || std::isinf(next) ? bound.value + inward * 1e-17 : next;
}

std::string decimal(long double magnitude) {
  std::array<char, 400> digits{};
  char* const first = digits.data();
  if (magnitude == std::floor(magnitude)) return fmt::format("{:.0f}", magnitude);
  return {first, std::to_chars(first, first + digits.size(), static_cast<double>(magnitude),
                               std::chars_format::fixed)
                     .ptr};
}

// Well-formed numbers that are further from zero than the magnitude, or as far if `or_equal`.
Automaton beyond(const std::string& sign, long double magnitude, bool or_equal) {
  const std::string digits = decimal(std::abs(magnitude));
  const size_t point = std::min(digits.find('.'), digits.size());
  const bool whole = point == digits.size();
  std::string pattern = fmt::format(R"(\d{{{},}}(\..*)?)", point + 1);
  std::string same;
  for (size_t i = 0; i < digits.size(); ++i) {
    if (i != point && digits[i] != '9') {
      pattern += fmt::format("|{}[{}-9]{}", same, static_cast<char>(digits[i] + 1),
                             i < point ? fmt::format(R"(\d{{{}}}(\..*)?)", point - i - 1) : ".*");
    }
    same += i == point ? "\\." : digits.substr(i, 1);
  }
  if (or_equal) same += whole ? R"((\..*)?)" : ".*";
  if (!or_equal) same += whole ? R"(\.0*[1-9].*)" : "0*[1-9].*";
  return whole_match(sign + "(" + pattern + "|" + same + ")");
}

Automaton multiples_of(int factor) {
  return Automaton::explore(0, [&](int remainder, Automaton::Edges<int>& edges) {
    if (remainder == 0) edges.push_back({{'-', '-'}, 0});
    for (char32_t digit = '0'; digit <= '9'; ++digit)
      edges.push_back({{digit, digit}, static_cast<int>(10 * remainder + digit - '0') % factor});
    return remainder == 0;
  });
}

}  // namespace

Automaton number_texts(const NumberRange& range, bool negative) {
  // Mirrored if negative, so that `near` is the bound on zero's side.
  const auto mirrored = [&](const std::optional<NumberBound>& bound,
                            int inward) -> std::optional<long double> {
    if (!bound) return std::nullopt;
    return closed_bound(*bound, range.whole, inward) * (negative ? -1 : 1);
  };
  const auto near = negative ? mirrored(range.upper, -1) : mirrored(range.lower, 1);
  const auto far = negative ? mirrored(range.lower, 1) : mirrored(range.upper, -1);
  if (far && *far < 0) return {};

  // The limits on digits keep a model from writing them without end, and keep a fraction's whole part exact
  // in a double.
  const std::string sign = negative ? "-" : "";
  const size_t digits = near && *near > 1e18L ? decimal(*near).size() : 18;
  std::string syntax = range.multiple_of > 1 ? R"(0|[1-9]\d*)" : fmt::format(R"(0|[1-9]\d{{0,{}}})", digits);
  if (!range.whole) syntax += R"(|(0|[1-9]\d{0,14})\.\d{1,17})";
  Automaton texts = whole_match(sign + "(" + syntax + ")");
  if (negative) texts = texts & beyond(sign, 0, false);
  if (near && *near > 0) texts = texts & beyond(sign, *near, true);
  if (far && (*far < 1e19L || digits > 18 || range.multiple_of > 1))
    texts = texts - beyond(sign, *far, false);
  return range.multiple_of > 1 ? texts & multiples_of(range.multiple_of) : texts;
}

}  // namespace troupe::grammar
