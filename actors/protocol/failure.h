#pragma once

// An Error is thrown within a process; a Failure is the same as a value, which can be sent.

#include <type_traits>

#include "runtime/common/error.h"
#include "troupe/error.h"

namespace troupe {

using client::Callback;
using client::Done;
using client::Failure;
using client::FailureKind;
using client::Result;

static_assert(static_cast<int>(ErrorKind::internal) == static_cast<int>(FailureKind::internal));

inline Failure to_failure(const Error& error) {
  return {static_cast<FailureKind>(error.kind()), error.what(), error.field()};
}

inline Error to_error(const Failure& failure) {
  return {static_cast<ErrorKind>(failure.kind), failure.message, failure.field};
}

// Within a catch block: what was thrown.
Failure current_failure();

template <class Work>
Result<std::invoke_result_t<Work&>> attempt(Work&& work) {
  try {
    return work();
  } catch (...) {
    return current_failure();
  }
}

}  // namespace troupe
