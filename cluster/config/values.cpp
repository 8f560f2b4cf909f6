#include "cluster/config/values.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <functional>
#include <map>
#include <numeric>
#include <optional>
#include <utility>

#include "runtime/common/error.h"
#include "runtime/common/letter_case.h"
#include "runtime/model/architecture.h"

namespace troupe {
namespace {

constexpr size_t kMaxDevices = 256;  // of one node
constexpr const char* kDecimalUnits[] = {"kb", "mb", "gb", "tb"};

// A number that is not negative, times the unit that follows it.
std::optional<double> parse_quantity(std::string_view text, const std::map<std::string, double>& units) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || !std::isfinite(number) || number < 0) return std::nullopt;
  std::string name = ascii_lower({end, text.end()});
  std::erase_if(name, [](char c) { return std::string_view(" \t\u00a0").find(c) != std::string_view::npos; });
  const auto unit = units.find(name);
  if (unit == units.end()) return std::nullopt;
  return number * unit->second;
}

bool is_uint16(std::string_view text, uint16_t& value) {
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  return error == std::errc() && end == text.end();
}

// It can't begin with '-' or '.', so it never passes for an option or a relative path.
bool is_word(std::string_view text, std::string_view punctuation, size_t max_length) {
  const auto allowed = [&](unsigned char c) {
    return std::isalnum(c) || punctuation.find(c) != std::string_view::npos;
  };
  return !text.empty() && text.size() <= max_length && text[0] != '-' && text[0] != '.' &&
         std::ranges::all_of(text, allowed);
}

// Also as YAML 1.1 and Python write it, such as +1_000.
template <class Number>
std::optional<Number> read_number(std::string_view text) {
  std::string digits(text.substr(text.starts_with('+')));
  std::erase(digits, '_');
  Number value{};
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  return error == std::errc() && end == digits.data() + digits.size() ? std::optional(value) : std::nullopt;
}

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter != b[j - 1])});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

}  // namespace

int64_t parse_integer(std::string_view text, int64_t min, int64_t max) {
  // Such as 4096.0 and 1e4. Not 4.000, which may mean four thousand.
  const bool ambiguous = text.size() > 4 && text[text.size() - 4] == '.';
  const double real = read_number<double>(text).value_or(NAN);
  std::optional<int64_t> value = read_number<int64_t>(text);
  if (!value && !ambiguous && std::abs(real) < 0x1p53 && real == std::floor(real)) value = std::llround(real);
  if (!value || *value < min || *value > max)
    refuse("'{}' is not a whole number from {} to {}", text, min, max);
  return *value;
}

double parse_number(std::string_view text, double min, double max) {
  const bool percent = text.ends_with('%') && max == 1;
  const double value =
      read_number<double>(text.substr(0, text.size() - percent)).value_or(NAN) / (percent ? 100 : 1);
  if (!(value >= min && value <= max)) refuse("'{}' is not a number from {} to {}", text, min, max);
  return value;
}

int64_t parse_count(std::string_view text, int64_t max) {
  constexpr std::string_view kUnits = "kmgtKMGT";
  const size_t unit = text.empty() ? std::string_view::npos : kUnits.find(text.back());
  if (unit == std::string_view::npos) return parse_integer(text, 1, max);
  const double count = parse_quantity(text.substr(0, text.size() - 1), {{"", 1}}).value_or(0) *
                       std::pow(unit < 4 ? 1000 : 1024, unit % 4 + 1);
  if (count < 1 || count > static_cast<double>(max))
    refuse("'{}' is not a number from 1 to {}, such as 4096 or 32k", text, max);
  return std::llround(count);
}

int parse_context(std::string_view text) {
  return ascii_lower(text) == "auto" || text == "-1" ? 0 : static_cast<int>(parse_count(text, 1 << 30));
}

std::optional<bool> as_switch(std::string_view text) {
  const std::string value = ascii_lower(text);
  if (value == "true" || value == "1" || value == "yes" || value == "on") return true;
  if (value == "false" || value == "0" || value == "no" || value == "off") return false;
  return std::nullopt;
}

bool parse_switch(std::string_view text) {
  if (const std::optional<bool> value = as_switch(text)) return *value;
  refuse("'{}' is neither true nor false", text);
}

std::string parse_choice(std::string_view text, const std::vector<std::string>& choices) {
  std::string choice = ascii_lower(text);
  if (!std::ranges::count(choices, choice)) refuse("'{}' is not one of {}", text, fmt::join(choices, ", "));
  return choice;
}

std::string parse_log_level(std::string_view text) {
  // The other servers have more levels.
  static const std::map<std::string, std::string> nearest = {{"trace", "debug"},
                                                             {"notset", "debug"},
                                                             {"warn", "warning"},
                                                             {"critical", "error"},
                                                             {"fatal", "error"}};
  const auto other = nearest.find(ascii_lower(text));
  return other != nearest.end() ? other->second : parse_choice(text, {"debug", "info", "warning", "error"});
}

bool is_json_log_format(std::string_view text) { return parse_choice(text, {"text", "json"}) == "json"; }

std::string Address::text() const {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port)
                                             : fmt::format("[{}]:{}", host, port);
}

Address parse_address(std::string_view text) {
  Address address{"127.0.0.1"};
  if (text.starts_with("http://"))
    text = text.substr(0, text.size() - (text.size() > 7 && text.ends_with('/'))).substr(7);
  const size_t colon = text.rfind(':');
  if (!is_uint16(text.substr(colon + 1), address.port) || text.find('/') != std::string_view::npos) {
    refuse("'{}' is not an address such as 127.0.0.1:8000", text);
  }
  if (colon == std::string_view::npos) return address;
  std::string_view host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  check_host(host);
  address.host = host;
  return address;
}

uint64_t parse_size(std::string_view text) {
  static const std::map<std::string, double> units = {
      {"", 1},         {"b", 1},        {"kb", 1e3},    {"mb", 1e6},    {"gb", 1e9},     {"tb", 1e12},
      {"ki", 0x1p10},  {"mi", 0x1p20},  {"gi", 0x1p30}, {"ti", 0x1p40}, {"kib", 0x1p10}, {"mib", 0x1p20},
      {"gib", 0x1p30}, {"tib", 0x1p40}, {"k", 0x1p10},  {"m", 0x1p20},  {"g", 0x1p30},   {"t", 0x1p40}};
  const auto bytes = parse_quantity(text, units);
  if (!bytes || *bytes < 1 || *bytes > 0x1p60) refuse("'{}' is not a size such as 512MiB or 60GiB", text);
  const auto whole = static_cast<uint64_t>(*bytes);
  if (const std::string lower = ascii_lower(text);
      std::ranges::any_of(kDecimalUnits, [&](const char* unit) { return lower.ends_with(unit); })) {
    spdlog::info("{} is taken as {} bytes; for multiples of 1,024, write KiB, MiB, GiB or TiB", text, whole);
  }
  return whole;
}

double parse_duration(std::string_view text) {
  static const std::map<std::string, double> units = {
      {"", 1},     {"ms", 1e-3},    {"s", 1},    {"sec", 1},      {"seconds", 1}, {"m", 60},
      {"min", 60}, {"minutes", 60}, {"h", 3600}, {"hours", 3600}, {"d", 86400}};
  // Go writes several parts, as in 1m30s.
  const size_t unit = std::min(text.find_first_of("hm"), text.size());
  const std::string_view rest = text.substr(std::min(unit + 1, text.size()));
  const bool in_parts = !rest.empty() && rest.size() < 16 && rest[0] <= '9' && rest.back() > '9';
  auto seconds = parse_quantity(in_parts ? text.substr(0, unit + 1) : text, units);
  if (seconds && in_parts) *seconds += parse_duration(rest);
  if (!seconds || *seconds > 365 * 86400) refuse("'{}' is not a time such as 30s or 5m, up to a year", text);
  return *seconds;
}

std::chrono::milliseconds in_milliseconds(double seconds) {
  return std::chrono::milliseconds(std::llround(seconds * 1000));
}

std::chrono::seconds in_whole_seconds(double seconds) {
  return std::chrono::seconds(std::llround(std::ceil(seconds)));
}

std::string parse_quantization(std::string_view text) {
  return std::string(name_of(parse_quantisation(as_switch(text) == false ? "none" : text)));
}

std::string parse_kv_cache(std::string_view text) {
  return parse_choice(text, {"bf16", "fp8", "auto", "bfloat16", "fp8_e4m3"}).starts_with("fp8") ? "fp8"
                                                                                                : "bf16";
}

// Tools that follow YAML 1.1 read `off` as false, and write it back so.
bool parse_speculation(std::string_view text) {
  const std::optional<bool> on = as_switch(text);
  return on ? *on : parse_choice(text, {"auto", "off"}) == "auto";
}

std::vector<std::string> parse_devices(const std::vector<std::string>& devices) {
  std::vector<std::string> parsed;
  const std::vector<std::string> items = split_list(fmt::to_string(fmt::join(devices, ",")));
  if (items.size() > kMaxDevices) refuse("a node may have up to {} devices", kMaxDevices);
  for (const std::string& given : items) {
    std::string device = ascii_lower(given);
    if (device == "cuda") device = "cuda:0";
    uint16_t index = 0;
    if (is_uint16(device, index)) device.insert(0, "cuda:");
    const bool gpu = device.starts_with("cuda:") && is_uint16(std::string_view(device).substr(5), index);
    if (!gpu && device != "cpu" && device != "auto") {
      refuse("'{}' is not a device; use cpu, cuda:N or auto", given);
    }
    if (device == "auto" && items.size() > 1) refuse("auto can't be combined with other devices");
    parsed.push_back(device);
  }
  return parsed;
}

std::string parse_root_path(std::string_view text) {
  const std::string_view path = text.substr(0, text.find_last_not_of('/') + 1);
  if (path.find_first_of("?#%: ") != std::string_view::npos) refuse("'{}' is not a path such as /llm", text);
  return fmt::format("{}{}", path.empty() || path.starts_with('/') ? "" : "/", path);
}

void check_node_name(std::string_view name) {
  if (!is_word(name, "-_.", 63)) {
    refuse("'{}' can't name a node; use up to 63 letters, digits, '-', '_' and '.'", name);
  }
}

void check_host(std::string_view host) {
  if (!is_word(host, "-_.:", 253)) refuse("'{}' is not a host name or an IP address", host);
}

std::filesystem::path absolute_from(const std::filesystem::path& folder, const std::string& path) {
  const char* home = std::getenv("HOME");
  const auto joined =
      path.starts_with("~/") && home ? std::filesystem::path(home) / path.substr(2) : folder / path;
  const auto normal = std::filesystem::absolute(joined).lexically_normal();
  return normal.has_filename() ? normal : normal.parent_path();
}

std::vector<std::string> split_list(std::string_view text, std::string_view separators) {
  std::vector<std::string> items;
  for (size_t start = 0; (start = text.find_first_not_of(separators, start)) != std::string_view::npos;) {
    start += items.emplace_back(text.substr(start, text.find_first_of(separators, start) - start)).size();
  }
  return items;
}

std::string nearest_word(std::string_view typed, const std::vector<std::string>& known) {
  return *std::ranges::min_element(known, {}, std::bind_front(edit_distance, typed.substr(0, 64)));
}

}  // namespace troupe
