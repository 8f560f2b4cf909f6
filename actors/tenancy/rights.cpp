#include "actors/tenancy/rights.h"

#include <algorithm>
#include <charconv>

namespace troupe {

bool match_wildcards(std::string_view pattern, std::string_view text) {
  const size_t last_star = pattern.rfind('*');
  if (last_star == std::string_view::npos) return pattern == text;
  const std::string_view suffix = pattern.substr(last_star + 1);
  pattern.remove_suffix(suffix.size());
  if (!text.ends_with(suffix)) return false;
  text.remove_suffix(suffix.size());
  for (bool first = true; !pattern.empty(); first = false) {
    const std::string_view piece = pattern.substr(0, pattern.find('*'));
    pattern.remove_prefix(piece.size() + 1);
    const size_t found = text.find(piece);
    if (first ? found != 0 : found == std::string_view::npos) return false;
    text.remove_prefix(found + piece.size());
  }
  return true;
}

bool any_pattern_admits(const std::vector<std::string>& patterns, std::string_view name) {
  // As a folder, "acme-x/../other" is another tenant's adapter, though it matches "acme-*".
  const bool climbs = name == ".." || name.starts_with("../") || name.ends_with("/..") ||
                      name.find("/../") != std::string_view::npos;
  return std::ranges::any_of(patterns, [&](const std::string& pattern) {
    return pattern == "*" || pattern == name || (!climbs && match_wildcards(pattern, name));
  });
}

bool may_use(const client::Caller& caller, std::string_view adapter) {
  return !caller.rights || any_pattern_admits(caller.rights->adapters, adapter);
}

bool may_use_all(const client::Tenant& tenant) { return std::ranges::count(tenant.adapters, "*") > 0; }

std::optional<client::Rights> rights_of(const client::Tenant& tenant) {
  if (!tenant.sources) {
    if (may_use_all(tenant)) return std::nullopt;
    return client::Rights{tenant.adapters, tenant.adapters};
  }
  client::Rights rights{tenant.adapters};
  for (std::string source : *tenant.sources) {
    if (source.ends_with('/')) source.pop_back();
    rights.sources.insert(rights.sources.end(), {source, source + "/*"});
  }
  return rights;
}

std::optional<PinnedVersion> split_version(std::string_view text) {
  const size_t at = text.rfind('@');
  if (at == std::string_view::npos || at == 0) return std::nullopt;
  int version = 0;
  const char* const end = text.data() + text.size();
  if (std::from_chars(text.data() + at + 1, end, version).ptr != end || version < 1) return std::nullopt;
  return PinnedVersion{std::string(text.substr(0, at)), version};
}

std::optional<PinnedVersion> pin_for(const client::Caller& caller, std::string_view text) {
  std::optional<PinnedVersion> pin = split_version(text);
  return pin && may_use(caller, pin->name) ? pin : std::nullopt;
}

}  // namespace troupe
