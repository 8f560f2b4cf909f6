#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace troupe::tokenizer {

// A field in the wire format of Protocol Buffers. It has an integer or bytes; a float is four bytes.
struct ProtobufField {
  uint64_t number = 0;
  uint64_t integer = 0;
  std::string_view bytes;
};

// Refuses a message that is malformed.
void for_each_field(std::string_view message, const std::function<void(const ProtobufField&)>& visit);

}  // namespace troupe::tokenizer
