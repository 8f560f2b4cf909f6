#include <catch2/catch.hpp>
#include <set>

#include "actors/protocol/codec.h"
#include "actors/protocol/messages.h"
#include "schema/aggregates.h"
#include "schema/cluster.capnp.h"

namespace troupe::test {
namespace names {

using schema::aggregates::kIs;

// C++20 can't list a struct's fields, but compilers spell out a template's argument, and so name the field
// that a pointer leads to.
template <class T>
struct Specimen {
  static const T value;
};

template <class T>
struct Pointer {
  const T* to;
};

template <auto kValue>
std::string_view signature_with_value() {
  return __PRETTY_FUNCTION__;
}

template <class T>
std::string_view signature_with_type() {
  return __PRETTY_FUNCTION__;
}

// The argument's last word.
std::string last_word(std::string_view signature) {
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
  signature = signature.substr(0, signature.find(';'));
  signature = signature.substr(0, signature.find_last_of(kLetters) + 1);
  return std::string(signature.substr(signature.find_last_not_of(kLetters) + 1));
}

// max_tokens, maxTokens and MaxTokens are one name.
std::string plain(std::string name) {
  std::erase(name, '_');
  for (char& letter : name) letter = static_cast<char>(std::tolower(letter));
  return name;
}

// Walks a C++ type beside its schema, and lists where their names differ.
class Matcher {
 public:
  template <class T>
  void match(capnp::Type type) {
    if constexpr (schema::aggregates::kIsOptionalStruct<T>) {
      match<typename T::value_type>(type);
    } else if constexpr (kIs<T, std::optional> || kIs<T, std::vector>) {
      match<typename T::value_type>(type.isList() ? type.asList().getElementType() : type);
    } else if constexpr (std::is_enum_v<T>) {
      match_values<T>(type.asEnum(), std::make_index_sequence<8>());
    } else if constexpr (kIs<T, std::variant>) {
      match_alternatives<T>(type.asStruct(), std::make_index_sequence<std::variant_size_v<T>>());
    } else if constexpr (std::is_class_v<T> && !std::is_empty_v<T> && !std::is_same_v<T, std::string>) {
      compare(last_word(signature_with_type<T>()), type.asStruct().getShortDisplayName());
      match_fields<T>(type.asStruct(), std::make_index_sequence<boost::pfr::tuple_size_v<T>>());
    }
  }

  std::set<std::string> differences;
  std::set<std::string> seen;

 private:
  void compare(const std::string& ours, kj::StringPtr theirs) {
    seen.insert(ours);
    if (plain(ours) != plain(theirs.cStr())) differences.insert(ours + " is " + theirs.cStr());
  }

  template <class T, size_t kIndex>
  void match_field(capnp::StructSchema::Field field) {
    using Field = boost::pfr::tuple_element_t<kIndex, T>;
    constexpr Pointer<Field> kField{&boost::pfr::get<kIndex>(Specimen<T>::value)};
    compare(last_word(signature_with_value<kField>()), field.getProto().getName());
    match<Field>(field.getType());
  }

  template <class T, size_t... kIndex>
  void match_fields(capnp::StructSchema schema, std::index_sequence<kIndex...>) {
    REQUIRE(schema.getFields().size() == sizeof...(kIndex));
    (match_field<T, kIndex>(schema.getFields()[kIndex]), ...);
  }

  // An empty struct has only its alternative's name in the schema.
  template <class T>
  void match_alternative(capnp::StructSchema::Field field) {
    if constexpr (std::is_empty_v<T>)
      compare(last_word(signature_with_type<T>()), field.getProto().getName());
    match<T>(field.getType());
  }

  template <class T, size_t... kIndex>
  void match_alternatives(capnp::StructSchema schema, std::index_sequence<kIndex...>) {
    REQUIRE(schema.getFields().size() == sizeof...(kIndex));
    (match_alternative<std::variant_alternative_t<kIndex, T>>(schema.getFields()[kIndex]), ...);
  }

  template <class T, size_t... kValue>
  void match_values(capnp::EnumSchema schema, std::index_sequence<kValue...>) {
    const std::string ours[] = {last_word(signature_with_value<static_cast<T>(kValue)>())...};
    const auto theirs = schema.getEnumerants();
    REQUIRE(theirs.size() < sizeof...(kValue));
    for (unsigned i = 0; i < theirs.size(); ++i) compare(ours[i], theirs[i].getProto().getName());
    // A value with no name is spelled as its number.
    compare(ours[theirs.size()], std::to_string(theirs.size()).c_str());
  }
};

template <class T>
const T Specimen<T>::value{};

// wire::Hello, with two of its fields swapped.
struct Hello {
  std::string to;
  std::string from;
  int epoch = 0;
};

}  // namespace names

TEST_CASE("an empty text is an answer, and no failure") {
  const wire::Envelope read =
      wire::decode_envelope(wire::encode(wire::Envelope{.body = wire::Answer(std::string())}));
  CHECK(std::holds_alternative<std::string>(std::get<wire::Answer>(read.body)));
}

TEST_CASE("every field, alternative and value of a message has its name in the schema") {
  names::Matcher matcher;
  matcher.match<wire::Envelope>(capnp::Schema::from<schema::Envelope>());
  matcher.match<wire::Files>(capnp::Schema::from<schema::Files>());
  CHECK(matcher.differences == std::set<std::string>{});
  for (const char* name : {"bytes_from_leader", "Joined", "handed_over"}) CHECK(matcher.seen.contains(name));

  matcher.match<names::Hello>(capnp::Schema::from<schema::Hello>());
  CHECK(matcher.differences == std::set<std::string>{"from is to", "to is from"});
}

}  // namespace troupe::test
