#include "runtime/text/tokenizer/protobuf.h"

#include "runtime/common/error.h"

namespace troupe::tokenizer {
namespace {

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kWithLength = 2, kFixed32 = 5 };

[[noreturn]] void refuse_malformed() { refuse("the file is cut short, damaged or of another format"); }

std::string_view take_bytes(std::string_view& message, uint64_t size) {
  if (size > message.size()) refuse_malformed();
  const std::string_view bytes = message.substr(0, size);
  message.remove_prefix(size);
  return bytes;
}

uint64_t take_varint(std::string_view& message) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    const uint8_t byte = take_bytes(message, 1)[0];
    value |= uint64_t{byte & 0x7FU} << shift;
    if (byte < 0x80) return value;
  }
  refuse_malformed();
}

}  // namespace

void for_each_field(std::string_view message, const std::function<void(const ProtobufField&)>& visit) {
  while (!message.empty()) {
    const uint64_t tag = take_varint(message);
    ProtobufField field{.number = tag >> 3};
    switch (tag & 7) {
      case kVarint:
        field.integer = take_varint(message);
        break;
      case kFixed64:
        field.bytes = take_bytes(message, 8);
        break;
      case kWithLength:
        field.bytes = take_bytes(message, take_varint(message));
        break;
      case kFixed32:
        field.bytes = take_bytes(message, 4);
        break;
      default:
        refuse_malformed();
    }
    visit(field);
  }
}

}  // namespace troupe::tokenizer
