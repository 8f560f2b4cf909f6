#pragma once

// Checks that keep CAF away from cases where it would hang, abort or admit anyone.

#include "troupe/client.h"

namespace troupe {

// Refuses missing or malformed files, a key that is not the certificate's, and a certificate that the
// authority didn't sign or that has expired.
void check_credentials(const client::Credentials& credentials);

// Throws Error(unavailable) unless a TCP connection opens in time. CAF would wait for minutes, and hold up
// its other connects meanwhile.
void probe(const client::Address& address, std::chrono::milliseconds timeout);

}  // namespace troupe
