#include "runtime/source/environment.h"

#include <pwd.h>
#include <unistd.h>

#include <cstdlib>

#include "runtime/common/error.h"
#include "runtime/common/letter_case.h"

namespace troupe::source {
namespace {

// A service may be started with no HOME.
std::filesystem::path home_folder() {
  if (const std::string home = setting({"HOME"}); !home.empty()) return home;
  passwd entry{};
  passwd* found = nullptr;
  char storage[4096];
  getpwuid_r(getuid(), &entry, storage, sizeof(storage), &found);
  if (!found) refuse("this user has no home folder; set HOME");
  return found->pw_dir;
}

}  // namespace

std::string setting(std::initializer_list<const char*> names, std::string_view fallback) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value && !trimmed(value).empty()) return std::string(trimmed(value));
  }
  return std::string(fallback);
}

std::filesystem::path path_setting(std::initializer_list<const char*> names,
                                   const std::filesystem::path& fallback) {
  const std::string path = setting(names, fallback.string());
  return path.starts_with("~/") ? home_folder() / path.substr(2) : std::filesystem::absolute(path);
}

bool is_switched_on(std::initializer_list<const char*> names) {
  const std::string value = ascii_lower(setting(names));
  return value == "1" || value == "true" || value == "yes" || value == "on";
}

std::filesystem::path user_cache_folder() { return path_setting({"XDG_CACHE_HOME"}, "~/.cache"); }

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  if (text.starts_with("\uFEFF")) text.remove_prefix(3);
  text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

}  // namespace troupe::source
