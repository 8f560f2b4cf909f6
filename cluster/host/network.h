#pragma once

#include <string>

#include "cluster/config/values.h"
#include "runtime/store/disk.h"

namespace troupe {

// Whether `host` is one of this machine's addresses.
bool is_this_machine(const std::string& host);
bool is_loopback(const std::string& host);
bool is_wildcard(const std::string& host);

// These throw an Error that names the address and the cause.
Descriptor listen_on(const Address& address);
Descriptor connect_to(const Address& address, std::chrono::seconds timeout);

bool can_listen_on(const Address& address);
// It lies below the range of outgoing connections' ports, so that it is still free after a restart.
// While this process lives, no other of Troupe's picks the same.
uint16_t pick_free_port(const std::string& host);

// The address of this end of a connection.
std::string local_host_of(const Descriptor& connection);

}  // namespace troupe
