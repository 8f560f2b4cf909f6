#pragma once

#include <filesystem>
#include <initializer_list>
#include <string>
#include <string_view>

namespace troupe::source {

// The first of these environment variables that is set and not empty.
std::string setting(std::initializer_list<const char*> names, std::string_view fallback = {});
// The same for a path, which may begin with ~/.
std::filesystem::path path_setting(std::initializer_list<const char*> names,
                                   const std::filesystem::path& fallback);
bool is_switched_on(std::initializer_list<const char*> names);
std::filesystem::path user_cache_folder();

std::string_view trimmed(std::string_view text);

}  // namespace troupe::source
