#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string_view>

namespace troupe {

// Keeps key order, which chat templates and PEFT's patterns depend on. Look-up is linear in the number of
// keys: read large objects, such as a vocabulary, as SortedJson.
using Json = nlohmann::ordered_json;
using SortedJson = nlohmann::json;

inline constexpr int kMaxJsonDepth = 64;
inline constexpr size_t kMaxJsonKeys = 16384;           // in one object of a Json
inline constexpr size_t kMaxModelConfigKeys = 1 << 17;  // it may give each expert's matrices a format
inline constexpr size_t kMaxConfigBytes = 16 << 20;
inline constexpr size_t kMaxIndexBytes = 64 << 20;  // of a model's list of tensors

// These refuse malformed and over-limit text with an Error that begins with `what`.
Json parse_json(std::string_view text, std::string_view what, size_t max_keys = kMaxJsonKeys);
SortedJson parse_sorted_json(std::string_view text, std::string_view what);

// Reads a file that holds one object.
Json read_json_object(const std::filesystem::path& path, size_t max_keys = kMaxJsonKeys);

}  // namespace troupe
