#include "runtime/source/hub_address.h"

#include <algorithm>

#include "runtime/source/http.h"
#include "runtime/source/remote_folder.h"

namespace troupe::source {
namespace {

// Where the hub's own grammar ends the revision: at the first slash, but for refs/pr/N and refs/convert/NAME.
size_t end_of_revision(std::string_view text) {
  for (const std::string_view special : {"refs/pr/", "refs/convert/"}) {
    if (text.starts_with(special)) return text.find('/', special.size());
  }
  return text.find('/');
}

}  // namespace

std::string HubAddress::text() const {
  const std::string path = repo + "/" + subfolder;
  return "hf://" + path.substr(0, path.size() - 1) + (revision.empty() ? "" : "@" + revision);
}

std::string HubAddress::cache_name() const {
  std::string name = repo;
  if (const size_t slash = name.find('/'); slash != std::string::npos) name.replace(slash, 1, "--");
  return "models--" + name;
}

std::vector<HubAddress> parse_hub_address(std::string_view address) {
  if (address.starts_with("hf://")) address.remove_prefix(5);
  std::string_view path = address.substr(0, address.find('@'));
  const bool has_revision = path.size() < address.size();
  std::string_view rest = address.substr(path.size() + has_revision);
  if (path.ends_with('/')) path.remove_suffix(1);
  if (rest.ends_with('/')) rest.remove_suffix(1);

  const std::string_view kind = std::ranges::count(path, '/') >= 2 ? path.substr(0, path.find('/')) : "";
  if (kind == "models") path.remove_prefix(kind.size() + 1);
  if (kind == "datasets" || kind == "spaces" || kind == "kernels" || kind == "buckets")
    refuse("'{}' is among the hub's {}; only its model repositories are read", address, kind);
  const std::string repo(path.substr(0, path.find('/', path.find('/') + 1)));
  const std::string subfolder =
      repo.size() < path.size() ? std::string(path.substr(repo.size() + 1)) + "/" : "";

  std::vector<HubAddress> readings = {{repo, subfolder, url_unescape(rest)}};
  if (const size_t end = end_of_revision(rest); subfolder.empty() && end != std::string_view::npos)
    readings.push_back({repo, std::string(rest.substr(end + 1)) + "/", url_unescape(rest.substr(0, end))});
  if (!is_plain_path(path) || (has_revision && !is_plain_path(readings[0].revision)) ||
      url_escape(repo, "/") != repo || repo.find("--") != std::string::npos) {
    refuse("'{}' is not a hub address: the form is org/repo[/subfolder][@revision]", address);
  }
  return readings;
}

}  // namespace troupe::source
