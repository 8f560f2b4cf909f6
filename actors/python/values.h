#pragma once

// The client's structs as Python's dicts, and back. The names of fields and of enums' values come from
// schema/client.capnp, so a new field needs no line here. Every function needs the GIL.

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include "schema/aggregates.h"

namespace troupe::python {

namespace nb = nanobind;
using schema::aggregates::kIs;

// Of a struct's fields or an enum's values, as Python spells them.
const std::vector<nb::handle>& names_in(capnp::Type type);
// The type of a struct's field, or for a list or an optional value that of its elements.
capnp::Type type_of_field(capnp::Type owner, unsigned index);
// Refuses a name that the type lacks.
unsigned index_of_name(capnp::Type type, nb::handle name);
[[noreturn]] void refuse_value(nb::handle value, const std::string& field, std::string_view wanted);

template <class T>
nb::object to_python(const T& value, capnp::Type type) {
  if constexpr (std::is_arithmetic_v<T>) {
    return nb::cast(value);
  } else if constexpr (std::is_enum_v<T>) {
    return nb::borrow(names_in(type)[static_cast<size_t>(value)]);
  } else if constexpr (std::is_empty_v<T>) {
    return nb::none();
  } else if constexpr (std::is_same_v<T, std::string>) {
    if (type.isData()) return nb::bytes(value.data(), value.size());
    return nb::steal(PyUnicode_DecodeUTF8(value.data(), std::ssize(value), "replace"));
  } else if constexpr (kIs<T, std::optional>) {
    return value ? to_python(*value, type) : nb::none();
  } else if constexpr (kIs<T, std::vector>) {
    nb::list list;
    for (const auto& element : value) list.append(to_python(element, type));
    return list;
  } else {
    const std::vector<nb::handle>& names = names_in(type);
    nb::dict dict;
    boost::pfr::for_each_field(value, [&](const auto& member, size_t index) {
      dict[names[index]] = to_python(member, type_of_field(type, index));
    });
    return dict;
  }
}

// A field that is absent or None keeps its default.
template <class T>
void read_python(nb::handle from, T& value, capnp::Type type, const std::string& field) {
  if constexpr (std::is_same_v<T, bool>) {
    if (!nb::try_cast(from, value)) refuse_value(from, field, "True or False");
  } else if constexpr (std::is_arithmetic_v<T>) {
    if (!nb::try_cast(from, value))
      refuse_value(from, field, std::is_integral_v<T> ? "a whole number within its range" : "a number");
  } else if constexpr (std::is_enum_v<T>) {
    value = static_cast<T>(index_of_name(type, from));
  } else if constexpr (std::is_same_v<T, std::string>) {
    if (type.isData()) {
      const auto bytes = nb::cast<nb::bytes>(from);
      value.assign(bytes.c_str(), bytes.size());
    } else if (!nb::try_cast(from, value)) {
      refuse_value(from, field, "Unicode text");
    }
  } else if constexpr (kIs<T, std::optional>) {
    read_python(from, value.emplace(), type, field);
  } else if constexpr (kIs<T, std::vector>) {
    if (nb::isinstance<nb::str>(from) || !nb::isinstance<nb::iterable>(from))
      refuse_value(from, field, "a list");
    for (const nb::handle element : from) read_python(element, value.emplace_back(), type, field);
  } else {
    for (const auto& entry : nb::cast<nb::dict>(from)) {
      const unsigned wanted = index_of_name(type, entry.first);
      if (entry.second.is_none()) continue;
      boost::pfr::for_each_field(value, [&](auto& member, size_t index) {
        if (index == wanted)
          read_python(entry.second, member, type_of_field(type, index), nb::cast<std::string>(entry.first));
      });
    }
  }
}

template <class Schema, class T>
T from_python(nb::handle from, const std::string& field = {}) {
  T value{};
  read_python(from, value, capnp::Type::from<Schema>(), field);
  return value;
}

}  // namespace troupe::python
