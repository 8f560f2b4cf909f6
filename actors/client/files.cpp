// What the client reads from its own machine.

#include <yaml-cpp/yaml.h>

#include "actors/protocol/failure.h"
#include "runtime/adapter/import.h"
#include "runtime/adapter/saved_files.h"
#include "runtime/common/files.h"
#include "runtime/common/json.h"
#include "troupe/client.h"

namespace troupe::client {
namespace {

namespace fs = std::filesystem;

// As the command reads the key: in any letter case, and with - for _.
std::string state_dir_setting(const YAML::Node& file) {
  for (const auto& entry : file) {
    std::string key = entry.first.as<std::string>("");
    for (char& letter : key)
      letter = letter == '-' ? '_' : static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    if (key == "state_dir" && !entry.second.IsNull()) return entry.second.as<std::string>();
  }
  return ".troupe";
}

fs::path state_dir_of(const fs::path& nodes_yaml) {
  try {
    std::string text = read_file(nodes_yaml, kMaxConfigBytes);
    if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
    const std::string setting = state_dir_setting(YAML::Load(text));
    const char* home = std::getenv("HOME");
    if (home && setting.starts_with("~/")) return fs::path(home) / setting.substr(2);
    return nodes_yaml.parent_path() / setting;
  } catch (const YAML::Exception& error) {
    refuse("{}: {}", nodes_yaml.string(), error.what());
  }
}

Endpoint read_endpoint(const fs::path& state_dir) {
  const fs::path file = state_dir / "client.json";
  if (!fs::exists(file)) {
    fail(ErrorKind::unavailable, "no cluster has been started in {}; run `cluster up`", state_dir.string());
  }
  const Json json = read_json_object(file);
  try {
    const auto path = [&](const char* key) { return state_dir / json.at(key).get<std::string>(); };
    Endpoint endpoint{{}, {path("ca"), path("certificate"), path("key")}};
    for (const auto& address : json.at("addresses").get<std::vector<std::string>>()) {
      const size_t colon = address.rfind(':');
      std::string host = address.substr(0, colon);
      std::erase_if(host, [](char letter) { return letter == '[' || letter == ']'; });
      endpoint.addresses.push_back({host, std::stoi(address.substr(colon + 1))});
    }
    return endpoint;
  } catch (const std::exception& error) {
    refuse("{} is malformed: {}", file.string(), error.what());
  }
}

std::vector<File> read_files(const fs::path& folder) {
  constexpr size_t kMaxUploadBytes = size_t{4} << 30;
  const AdapterFolder source(folder);
  const SavedFiles saved(folder);
  const fs::path weights = saved.weights();
  if (weights.empty()) saved.refuse_missing_weights();
  std::vector<File> files;
  const auto add = [&](std::string name, const fs::path& file) {
    files.push_back({std::move(name), read_adapter_file(source, file, kMaxUploadBytes)});
  };
  for (const fs::path& file : {saved.config(), weights}) add(file.filename(), file);
  for (const auto& [name, file] : saved.text()) add(name, file);
  return files;
}

}  // namespace

Endpoint find_cluster(const fs::path& nodes_yaml_or_state_dir) {
  const fs::path& path = nodes_yaml_or_state_dir;
  return attempt([&] { return read_endpoint(fs::is_directory(path) ? path : state_dir_of(path)); }).value();
}

std::vector<File> read_adapter_folder(const fs::path& folder) {
  return std::move(attempt([&] { return read_files(folder); }).value());
}

}  // namespace troupe::client
