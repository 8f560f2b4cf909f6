#include "actors/protocol/codec.h"

#include "schema/aggregates.h"
#include "schema/cluster.capnp.h"

namespace troupe::wire {
namespace {

using schema::aggregates::decode_as;
using schema::aggregates::encode_as;

void check_size(size_t bytes) {
  if (bytes > kMaxMessageBytes)
    refuse("a message of {} bytes is over the limit of {}", bytes, kMaxMessageBytes);
}

}  // namespace

std::string encode(const Envelope& envelope) {
  std::string bytes = encode_as<schema::Envelope>(envelope);
  check_size(bytes.size());
  return bytes;
}

std::string encode(const Files& files) { return encode_as<schema::Files>(files); }

Envelope decode_envelope(std::string_view bytes) {
  check_size(bytes.size());
  return decode_as<schema::Envelope, Envelope>(bytes);
}

Files decode_files(std::string_view bytes) { return decode_as<schema::Files, Files>(bytes); }

}  // namespace troupe::wire
