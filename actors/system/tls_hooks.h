#pragma once

namespace troupe {

// Mends two faults of CAF's TLS, for the connections that the calling thread creates from now on.
//
// OpenSSL queues errors by thread, and reports any that is left there as the failure of the next call that
// would block. CAF serves all connections on one thread and never empties the queue, so one peer's abrupt
// end would break another's connection. And CAF would wait for ever, spinning, for a client's handshake.
void hook_tls_on_this_thread();

}  // namespace troupe
