#include "actors/protocol/failure.h"

namespace troupe {

Failure current_failure() {
  try {
    throw;
  } catch (const Error& error) {
    return to_failure(error);
  } catch (const client::Error& error) {
    return error.failure();
  } catch (const std::bad_alloc&) {
    return {FailureKind::overloaded, "out of memory"};
  } catch (const std::exception& error) {
    return {FailureKind::internal, error.what()};
  }
}

}  // namespace troupe
