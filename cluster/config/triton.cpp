#include "cluster/config/triton.h"

#include <algorithm>

#include "runtime/common/error.h"
#include "runtime/common/json.h"
#include "runtime/common/letter_case.h"

namespace troupe {
namespace {

namespace fs = std::filesystem;

// Triton serves the highest version. Empty if the folder has none.
fs::path latest_version(const fs::path& model) {
  std::pair<long, fs::path> latest;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(model, ignored)) {
    const std::string name = entry.path().filename();
    if (name.find_first_not_of("0123456789") != std::string::npos) continue;
    if (fs::exists(entry.path() / "model.json", ignored)) {
      latest = std::max(latest, {std::strtol(name.c_str(), nullptr, 10), entry.path()});
    }
  }
  return latest.second;
}

fs::path find_version(const fs::path& folder) {
  fs::path found = latest_version(folder);
  if (!found.empty()) return found;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(folder, ignored)) {
    const fs::path version = latest_version(entry);
    if (version.empty()) continue;
    if (!found.empty()) refuse("{} holds several models; give the folder of one", folder.string());
    found = version;
  }
  return found;
}

// A relative path starts beside the file that holds it, or else at the working folder.
std::string beside(const fs::path& version, const std::string& path) {
  std::error_code ignored;
  return fs::exists(version / path, ignored) ? absolute_from(version, path).string() : path;
}

}  // namespace

std::vector<GivenFlag> read_triton_repository(const fs::path& folder) {
  const fs::path version = find_version(folder);
  if (version.empty()) return {};

  std::vector<GivenFlag> flags;
  const Json arguments = read_json_object(version / "model.json");
  for (const auto& [key, value] : arguments.items()) {
    if (value.is_null()) continue;
    GivenFlag flag{plain_flag_name("--" + ascii_lower(key)),
                   value.is_string() ? value.get<std::string>() : value.dump()};
    if (flag.name == "--model") flag.value = beside(version, flag.value);
    flags.push_back(flag);
  }
  if (!std::ranges::count(flags, "--model", &GivenFlag::name))
    refuse("{} has no \"model\"", (version / "model.json").string());
  flags.push_back({"--served-model-name", version.parent_path().filename()});

  const fs::path adapters_file = version / "multi_lora.json";
  const Json adapters = fs::exists(adapters_file) ? read_json_object(adapters_file) : Json::object();
  for (const auto& [name, path] : adapters.items()) {
    if (!path.is_string()) refuse("{}: the path of '{}' is not a string", adapters_file.string(), name);
    flags.push_back(
        {"--lora-modules", Json{{"name", name}, {"path", beside(version, path.get<std::string>())}}.dump()});
  }
  return flags;
}

}  // namespace troupe
