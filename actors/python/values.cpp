#include "actors/python/values.h"

#include <algorithm>
#include <map>

#include "troupe/error.h"

namespace troupe::python {
namespace {

// Never freed, since Python may have ended before this library's statics do.
nb::handle in_snake_case(capnp::Text::Reader camel_case) {
  std::string name;
  for (const unsigned char letter : camel_case) {
    if (std::isupper(letter)) name += '_';
    name += static_cast<char>(std::tolower(letter));
  }
  return PyUnicode_InternFromString(name.c_str());
}

}  // namespace

const std::vector<nb::handle>& names_in(capnp::Type type) {
  static std::map<uint64_t, std::vector<nb::handle>> known;
  const auto list = [](capnp::Schema schema, auto members) -> const auto& {
    std::vector<nb::handle>& names = known[schema.getProto().getId()];
    if (names.empty()) {
      for (const auto member : members) names.push_back(in_snake_case(member.getProto().getName()));
    }
    return names;
  };
  return type.isEnum() ? list(type.asEnum(), type.asEnum().getEnumerants())
                       : list(type.asStruct(), type.asStruct().getFields());
}

capnp::Type type_of_field(capnp::Type owner, unsigned index) {
  const capnp::Type type = owner.asStruct().getFields()[index].getType();
  return type.isList() ? type.asList().getElementType() : type;
}

unsigned index_of_name(capnp::Type type, nb::handle name) {
  const std::vector<nb::handle>& names = names_in(type);
  const auto found = std::ranges::find_if(names, [&](nb::handle known) { return known.equal(name); });
  if (found != names.end()) return found - names.begin();
  throw client::Error({client::FailureKind::invalid, fmt::format("{} is not known", nb::repr(name).c_str())});
}

void refuse_value(nb::handle value, const std::string& field, std::string_view wanted) {
  throw client::Error({client::FailureKind::invalid,
                       fmt::format("{} must be {}, not {:.80}", field, wanted, nb::repr(value).c_str()),
                       field});
}

}  // namespace troupe::python
