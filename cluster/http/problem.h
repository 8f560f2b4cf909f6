#pragma once

#include <stdexcept>
#include <string>

#include "troupe/error.h"

namespace troupe::http {

// A refusal or a failure, before a dialect has put it in its own words.
struct Problem : std::runtime_error {
  Problem(int status, const std::string& message, std::string field = {})
      : std::runtime_error(message), status(status), field(std::move(field)) {}

  explicit Problem(const client::Failure& failure)
      : Problem(kStatusOfKind[static_cast<int>(failure.kind)], failure.message, failure.field) {}

  int status;
  std::string field;  // the request's field at fault, or empty

 private:
  static constexpr int kStatusOfKind[] = {400, 404, 409, 403, 429, 503, 500};
};

// The message, for a dialect whose errors have no other place for the field's name.
inline std::string naming_field(const std::string& field, const Problem& problem) {
  const std::string message = problem.what();
  return message.find(field) == std::string::npos ? field + ": " + message : message;
}

}  // namespace troupe::http
