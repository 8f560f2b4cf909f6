#pragma once

// Maps any C++ aggregate to its Cap'n Proto struct field by field, so that no message has a conversion of its
// own to keep in step. tests/actors/schema_test.cpp matches each field's name to the schema's.

#include <capnp/dynamic.h>
#include <capnp/message.h>
#include <capnp/serialize.h>

#include <boost/pfr/core.hpp>
#include <cstring>
#include <optional>
#include <variant>
#include <vector>

#include "runtime/common/error.h"

namespace troupe::schema::aggregates {

using capnp::DynamicList;
using capnp::DynamicStruct;
using capnp::DynamicValue;

template <class T, template <class...> class Template>
constexpr bool kIs = false;
template <template <class...> class Template, class... Arguments>
constexpr bool kIs<Template<Arguments...>, Template> = true;

template <class T>
constexpr bool kIsOptionalStruct = false;
template <class T>
constexpr bool kIsOptionalStruct<std::optional<T>> = std::is_class_v<T>;

// Where a value is written: a struct's field or a list's element. Not inlined, to keep the build short.
class Slot {
 public:
  Slot(DynamicStruct::Builder& owner, unsigned index) : struct_(&owner), index_(index) {}
  Slot(DynamicList::Builder& owner, unsigned index) : list_(&owner), index_(index) {}

  template <class Number>
  [[gnu::noinline]] void set_number(Number number) {
    set(number);
  }
  [[gnu::noinline]] void set_void() { set(capnp::VOID); }
  [[gnu::noinline]] void set_enum(int value) { set(capnp::DynamicEnum(type().asEnum(), value)); }
  [[gnu::noinline]] void set_string(const std::string& text) {
    if (text.empty()) return;
    if (type().isText()) return set(capnp::Text::Reader(text.data(), text.size()));
    set(capnp::Data::Reader(reinterpret_cast<const kj::byte*>(text.data()), text.size()));
  }
  [[gnu::noinline]] DynamicStruct::Builder init_struct() {
    return (struct_ ? struct_->init(field()) : (*list_)[index_]).as<DynamicStruct>();
  }
  [[gnu::noinline]] DynamicList::Builder init_list(size_t size) {
    return struct_->init(field(), size).as<DynamicList>();
  }

 private:
  capnp::StructSchema::Field field() const { return struct_->getSchema().getFields()[index_]; }
  capnp::Type type() const { return struct_ ? field().getType() : list_->getSchema().getElementType(); }
  void set(const DynamicValue::Reader& value) {
    if (struct_) return struct_->set(field(), value);
    list_->set(index_, value);
  }

  DynamicStruct::Builder* struct_ = nullptr;
  DynamicList::Builder* list_ = nullptr;
  unsigned index_;
};

// Where a value is read from.
class Source {
 public:
  Source(const DynamicStruct::Reader& owner, unsigned index) : struct_(&owner), index_(index) {}
  Source(const DynamicList::Reader& owner, unsigned index) : list_(&owner), index_(index) {}

  [[gnu::noinline]] bool present() const { return struct_->has(field()); }
  template <class T>
  [[gnu::noinline]] capnp::ReaderFor<T> as() const {
    return get().as<T>();
  }
  [[gnu::noinline]] int as_enum() const {
    const auto value = as<capnp::DynamicEnum>();
    if (value.getEnumerant() == nullptr) {
      refuse("{} has no value {}", value.getSchema().getShortDisplayName().cStr(), value.getRaw());
    }
    return value.getRaw();
  }
  [[gnu::noinline]] void copy_string(std::string& text) const {
    const auto bytes = as<capnp::Data>().asChars();
    text.assign(bytes.begin(), bytes.size());
  }

 private:
  capnp::StructSchema::Field field() const { return struct_->getSchema().getFields()[index_]; }
  DynamicValue::Reader get() const { return struct_ ? struct_->get(field()) : (*list_)[index_]; }

  const DynamicStruct::Reader* struct_ = nullptr;
  const DynamicList::Reader* list_ = nullptr;
  unsigned index_;
};

[[gnu::noinline]] inline void expect_fields(capnp::StructSchema schema, size_t count) {
  if (schema.getFields().size() == count) return;
  fail(ErrorKind::internal, "the schema's {} has {} fields, and the program's has {}",
       schema.getShortDisplayName().cStr(), schema.getFields().size(), count);
}

[[gnu::noinline]] inline unsigned chosen_alternative(const DynamicStruct::Reader& from) {
  KJ_IF_MAYBE (field, from.which()) return field->getIndex();
  refuse("an unknown kind of {}", from.getSchema().getShortDisplayName().cStr());
}

template <class T>
void write(Slot to, const T& value);

template <class T>
[[gnu::noinline]] void write_struct(DynamicStruct::Builder to, const T& value) {
  if constexpr (kIs<T, std::variant>) {
    expect_fields(to.getSchema(), std::variant_size_v<T>);
    // This selects the alternative. Writing it would not, if it is empty.
    to.clear(to.getSchema().getFields()[value.index()]);
    std::visit([&](const auto& chosen) { write(Slot(to, value.index()), chosen); }, value);
  } else {
    expect_fields(to.getSchema(), boost::pfr::tuple_size_v<T>);
    unsigned index = 0;
    boost::pfr::for_each_field(value, [&](const auto& field) { write(Slot(to, index++), field); });
  }
}

template <class T>
void write(Slot to, const T& value) {
  if constexpr (std::is_arithmetic_v<T>) {
    to.set_number(value);
  } else if constexpr (std::is_enum_v<T>) {
    to.set_enum(static_cast<int>(value));
  } else if constexpr (std::is_empty_v<T>) {
    to.set_void();
  } else if constexpr (std::is_same_v<T, std::string>) {
    to.set_string(value);
  } else if constexpr (kIsOptionalStruct<T>) {
    if constexpr (kIs<typename T::value_type, std::vector>) {
      if (value && value->empty()) to.init_list(0);
    }
    if (value) write(to, *value);
  } else if constexpr (kIs<T, std::optional>) {
    DynamicList::Builder list = to.init_list(value.has_value());
    if (value) write(Slot(list, 0), *value);
  } else if constexpr (kIs<T, std::vector>) {
    if (value.empty()) return;
    DynamicList::Builder list = to.init_list(value.size());
    for (unsigned i = 0; i < value.size(); ++i) write(Slot(list, i), value[i]);
  } else {
    write_struct(to.init_struct(), value);
  }
}

template <class T>
void read(Source from, T& value);

template <class Variant, size_t... kIndex>
void read_alternative(const DynamicStruct::Reader& from, Variant& value, std::index_sequence<kIndex...>) {
  const unsigned chosen = chosen_alternative(from);
  ((chosen == kIndex ? read(Source(from, chosen), value.template emplace<kIndex>()) : void()), ...);
}

template <class T>
[[gnu::noinline]] void read_struct(const DynamicStruct::Reader& from, T& value) {
  if constexpr (kIs<T, std::variant>) {
    read_alternative(from, value, std::make_index_sequence<std::variant_size_v<T>>());
  } else {
    expect_fields(from.getSchema(), boost::pfr::tuple_size_v<T>);
    unsigned index = 0;
    boost::pfr::for_each_field(value, [&](auto& field) { read(Source(from, index++), field); });
  }
}

template <class T>
void read([[maybe_unused]] Source from, T& value) {
  if constexpr (std::is_arithmetic_v<T>) {
    value = from.as<T>();
  } else if constexpr (std::is_enum_v<T>) {
    value = static_cast<T>(from.as_enum());
  } else if constexpr (std::is_same_v<T, std::string>) {
    from.copy_string(value);
  } else if constexpr (kIsOptionalStruct<T>) {
    if (from.present()) read(from, value.emplace());
  } else if constexpr (kIs<T, std::optional>) {
    const auto list = from.as<DynamicList>();
    if (list.size() > 0) read(Source(list, 0), value.emplace());
  } else if constexpr (kIs<T, std::vector>) {
    const auto list = from.as<DynamicList>();
    value = T(list.size());
    for (unsigned i = 0; i < list.size(); ++i) read(Source(list, i), value[i]);
  } else if constexpr (!std::is_empty_v<T>) {
    read_struct(from.as<DynamicStruct>(), value);
  }
}

template <class Schema, class T>
std::string encode_as(const T& value) {
  constexpr unsigned kFirstSegmentWords = 128;
  capnp::MallocMessageBuilder builder(kFirstSegmentWords);
  write_struct(builder.initRoot<DynamicStruct>(capnp::Schema::from<Schema>()), value);
  std::string bytes(capnp::computeSerializedSizeInWords(builder) * sizeof(capnp::word), '\0');
  kj::ArrayOutputStream stream(kj::arrayPtr(reinterpret_cast<kj::byte*>(bytes.data()), bytes.size()));
  capnp::writeMessage(stream, builder);
  return bytes;
}

template <class Schema, class T>
T decode_as(std::string_view bytes) {
  if (bytes.empty() || bytes.size() % sizeof(capnp::word) != 0) {
    refuse("{} bytes are not a whole message", bytes.size());
  }
  auto aligned = kj::heapArray<capnp::word>(bytes.size() / sizeof(capnp::word));
  std::memcpy(aligned.asBytes().begin(), bytes.data(), bytes.size());
  try {
    // Each word is read once, so more reading than that means pointers that overlap.
    capnp::FlatArrayMessageReader reader(aligned, {.traversalLimitInWords = 2 * aligned.size()});
    T value;
    read_struct(reader.getRoot<DynamicStruct>(capnp::Schema::from<Schema>()), value);
    return value;
  } catch (const kj::Exception& error) {
    refuse("{}", error.getDescription().cStr());
  }
}

}  // namespace troupe::schema::aggregates
