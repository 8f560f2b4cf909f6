#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string>

namespace troupe {

// Errors are classed by what the caller should do about them.
enum class ErrorKind {
  invalid,      // change the input
  not_found,    // name something that exists
  conflict,     // choose another name, or ask to replace
  forbidden,    // get permission
  overloaded,   // try again later
  unavailable,  // try again, here or elsewhere
  internal,     // report it
};

class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message, std::string field = {})
      : std::runtime_error(message), kind_(kind), field_(std::move(field)) {}

  ErrorKind kind() const { return kind_; }
  // The request field at fault, or empty.
  const std::string& field() const { return field_; }

 private:
  ErrorKind kind_;
  std::string field_;
};

template <class... Args>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<Args...> message, Args&&... args) {
  throw Error(kind, fmt::format(message, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> message, Args&&... args) {
  fail(ErrorKind::invalid, message, std::forward<Args>(args)...);
}

template <class... Args>
void check_field(bool holds, const char* field, fmt::format_string<Args...> message, Args&&... args) {
  if (!holds) throw Error(ErrorKind::invalid, fmt::format(message, std::forward<Args>(args)...), field);
}

}  // namespace troupe
