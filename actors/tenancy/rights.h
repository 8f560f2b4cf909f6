// Which names and sources a caller may use.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "troupe/tenants.h"

namespace troupe {

// `*` matches any text.
bool match_wildcards(std::string_view pattern, std::string_view text);
bool any_pattern_admits(const std::vector<std::string>& patterns, std::string_view name);

bool may_use(const client::Caller& caller, std::string_view adapter);
bool may_use_all(const client::Tenant& tenant);
// Absent if it has no limit. One of its `sources` covers what lies beneath it too.
std::optional<client::Rights> rights_of(const client::Tenant& tenant);

// The two parts of NAME@3. They count only if the whole string names nothing.
struct PinnedVersion {
  std::string name;
  int version = 0;
};
std::optional<PinnedVersion> split_version(std::string_view text);
// The same, if the caller may use the name.
std::optional<PinnedVersion> pin_for(const client::Caller& caller, std::string_view text);

}  // namespace troupe
