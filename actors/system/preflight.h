#pragma once

#include "troupe/client.h"

namespace troupe {

// Throws Error(unavailable) unless a TCP connection opens in time. CAF would wait for minutes, and hold up
// its other connects meanwhile.
void probe(const client::Address& address, std::chrono::milliseconds timeout);

}  // namespace troupe
