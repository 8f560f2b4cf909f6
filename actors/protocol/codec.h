#pragma once

// Messages as Cap'n Proto bytes.

#include <string_view>

#include "actors/protocol/messages.h"

namespace troupe::wire {

// A longer message would hold up heartbeats. Bulk goes over UCX or in chunks.
inline constexpr size_t kMaxMessageBytes = 32 << 20;

// Refuses a message beyond kMaxMessageBytes.
std::string encode(const Envelope& envelope);
std::string encode(const Files& files);

// These trust nothing, and refuse malformed bytes with the cause.
Envelope decode_envelope(std::string_view bytes);
Files decode_files(std::string_view bytes);

}  // namespace troupe::wire
