#pragma once

#include <yaml-cpp/yaml.h>

#include <filesystem>

namespace troupe {

// The file's one document. Refuses, with the line, what is malformed or too large. An alias counts as all
// that it stands for, so walking the result always ends soon.
YAML::Node read_yaml_file(const std::filesystem::path& file);

}  // namespace troupe
