#pragma once

namespace troupe {

// OpenSSL queues errors by thread, and reports any that is left there as the failure of the next call that
// would block. CAF serves all connections on one thread and never empties the queue, so one peer's abrupt
// end would break another's connection. This has connections that the calling thread creates from now on
// empty it whenever their socket would block. Other threads' connections are left alone.
void isolate_tls_errors_on_this_thread();

}  // namespace troupe
