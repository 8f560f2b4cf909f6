#pragma once

#include <string>
#include <vector>

namespace troupe::source {

struct HubAddress {
  std::string repo;
  std::string subfolder;  // empty, or ends with a slash
  std::string revision;   // empty: the default branch

  std::string branch() const { return revision.empty() ? "main" : revision; }
  // hf://org/repo[/subfolder][@revision]
  std::string text() const;
  std::string cache_name() const;
};

// Takes [hf://][models/]org/repo, and then [/subfolder][@revision] or, as the hub writes it,
// @revision/subfolder. A revision may hold slashes too, so org/repo@a/b has two readings: the revision a/b,
// and the folder b of the revision a.
std::vector<HubAddress> parse_hub_address(std::string_view address);

}  // namespace troupe::source
