#pragma once

#include <openssl/err.h>

#include <memory>
#include <string_view>

#include "runtime/common/error.h"

namespace troupe {

[[noreturn]] inline void fail_in_openssl(std::string_view action) {
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  fail(ErrorKind::internal, "cannot {}: {}", action, reason ? reason : "OpenSSL gives no reason");
}

// Owns what OpenSSL made, or throws if it made nothing.
template <class T>
std::shared_ptr<T> owned(T* made, void (*release)(T*), std::string_view action = "use OpenSSL") {
  if (!made) fail_in_openssl(action);
  return {made, release};
}

}  // namespace troupe
