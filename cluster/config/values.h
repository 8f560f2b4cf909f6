#pragma once

// The small notations that nodes.yaml and the command's flags share. Each parser refuses with the cause.

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace troupe {

struct Address {
  std::string host;
  uint16_t port = 0;

  // "host:port", with brackets around an IPv6 address.
  std::string text() const;
};

// "host:port", "[v6]:port", or a port alone, which is on loopback.
Address parse_address(std::string_view text);

int64_t parse_integer(std::string_view text, int64_t min, int64_t max);
double parse_number(std::string_view text, double min, double max);
// A whole number as vLLM takes it: 32k is 32,000, 32K is 32,768, and likewise with m, g and t.
int64_t parse_count(std::string_view text, int64_t max);
// Such a count, or 0 for "auto".
int parse_context(std::string_view text);
// Such as true, no or 1, in any letter case.
std::optional<bool> as_switch(std::string_view text);
bool parse_switch(std::string_view text);

// These take any letter case, and return lower case.
std::string parse_choice(std::string_view text, const std::vector<std::string>& choices);
std::string parse_log_level(std::string_view text);
// "json" or "text".
bool is_json_log_format(std::string_view text);

// Such as "64GiB", "1.5 GB" or "4096". GB and its like count in thousands, which the log points out.
uint64_t parse_size(std::string_view text);

// Seconds, from such as "30", "500ms", "30s", "5m" or "1h".
double parse_duration(std::string_view text);
std::chrono::milliseconds in_milliseconds(double seconds);
std::chrono::seconds in_whole_seconds(double seconds);  // rounded up

// These also take other servers' names for a value, and return ours.
std::string parse_quantization(std::string_view text);
std::string parse_kv_cache(std::string_view text);

bool parse_speculation(std::string_view text);

// "auto" alone, or "cpu" and "cuda:N" in any letter case, also with commas between.
std::vector<std::string> parse_devices(const std::vector<std::string>& devices);

// Such as "/llm", with no slash at its end.
std::string parse_root_path(std::string_view text);

// These are strict, since a node's name also names a folder, and a host is passed to ssh.
void check_node_name(std::string_view name);
void check_host(std::string_view host);

// Absolute and normal. A leading "~/" is the home folder.
std::filesystem::path absolute_from(const std::filesystem::path& folder, const std::string& path);

std::vector<std::string> split_list(std::string_view text, std::string_view separators = ", ");
// For a suggestion after a typo.
std::string nearest_word(std::string_view typed, const std::vector<std::string>& known);

}  // namespace troupe
