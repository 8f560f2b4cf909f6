#pragma once

#include <functional>
#include <stdexcept>
#include <string>
#include <utility>
#include <variant>

namespace troupe::client {

// Failures are classed by what the caller should do about them.
enum class FailureKind {
  invalid,      // change the input
  not_found,    // name something that exists
  conflict,     // choose another name, or ask to replace
  forbidden,    // get permission
  overloaded,   // try again later
  unavailable,  // try again, here or elsewhere
  internal,     // report it
};

struct Failure {
  FailureKind kind = FailureKind::internal;
  std::string message;
  std::string field;  // the request's field at fault, or empty
};

// What the blocking calls throw.
class Error : public std::runtime_error {
 public:
  explicit Error(Failure failure) : std::runtime_error(failure.message), failure_(std::move(failure)) {}

  const Failure& failure() const { return failure_; }

 private:
  Failure failure_;
};

// The value of a call that has none.
struct Done {};

template <class T>
class Result {
 public:
  Result(T value) : outcome_(std::move(value)) {}
  Result(Failure failure) : outcome_(std::move(failure)) {}

  bool ok() const { return outcome_.index() == 0; }
  // Only if not ok().
  const Failure& failure() const { return std::get<1>(outcome_); }
  // Throws an Error if not ok().
  T& value() {
    if (!ok()) throw Error(failure());
    return std::get<0>(outcome_);
  }

 private:
  std::variant<T, Failure> outcome_;
};

template <class T>
using Callback = std::function<void(Result<T>)>;

}  // namespace troupe::client
