#include "runtime/grammar/fitting.h"

#include <algorithm>
#include <cmath>

#include "runtime/text/unicode/unicode.h"

namespace troupe::grammar {
namespace {

// Json's own comparison minds the order of keys.
bool same_value(const Json& a, const Json& b) {
  spend(2 + (a.is_string() ? std::ssize(a.get_ref<const std::string&>()) / 64 : 0));
  if (!a.is_structured() || a.type() != b.type()) return a == b;
  if (a.size() != b.size()) return false;
  if (a.is_array()) return std::equal(a.begin(), a.end(), b.begin(), same_value);
  return std::ranges::all_of(a.get_ref<const Json::object_t&>(), [&](const auto& item) {
    const Json* theirs = member(b, item.first);
    return theirs && same_value(item.second, *theirs);
  });
}

bool count_fits(const Conjunction& schema, size_t count, const char* least, const char* most) {
  return std::cmp_greater_equal(count, schema.at_least(least)) &&
         std::cmp_less_equal(count, schema.at_most(most).value_or(std::numeric_limits<int>::max()));
}

bool number_fits(long double value, const NumberRange& range) {
  const auto inside = [&](const std::optional<NumberBound>& bound, int inward) {
    return !bound || (value - bound->value) * inward > 0 || (value == bound->value && !bound->exclusive);
  };
  return inside(range.lower, 1) && inside(range.upper, -1) &&
         (!range.whole || std::fmod(value, range.multiple_of) == 0);
}

bool text_fits(Schema& document, const std::string& text, const Conjunction& schema, bool formats) {
  spend(std::ssize(text) / 4);
  if (!count_fits(schema, unicode::length(text), "minLength", "maxLength")) return false;
  if (formats) {
    const std::optional<Automaton> texts = document.patterned_texts(schema);
    return !texts || texts->accepts(text);
  }
  return std::ranges::all_of(schema.all("pattern"), [&](const Json* pattern) {
    return document.pattern(pattern->get<std::string>(), Reading::wide).accepts(text);
  });
}

bool members_fit(Schema& document, const Json& object, const Conjunction& schema, bool formats) {
  const auto present = [&](const std::string& name) { return member(object, name) != nullptr; };
  return count_fits(schema, object.size(), "minProperties", "maxProperties") &&
         std::ranges::all_of(schema.required(), present) &&
         std::ranges::all_of(object.get_ref<const Json::object_t&>(), [&](const auto& item) {
           return fits(document, item.first, document.property_names(schema), formats) &&
                  fits(document, item.second, document.property(schema, item.first), formats);
         });
}

bool objects_differ(Schema& document, const Conjunction& schema, const Conjunction& rival) {
  const std::vector<std::string> names = schema.names();
  std::set<std::string> always_there = schema.required();
  for (const std::string& name : rival.required()) {
    spend(std::ssize(names));
    if (std::ranges::count(names, name) > 0) {
      always_there.insert(name);
    } else if (schema.lists_its_keys()) {
      return true;
    }
  }
  // Tags that tell a union's members apart are constants. Looking deeper might never end.
  return std::ranges::any_of(always_there, [&](const std::string& name) {
    const Conjunction ours = document.property(schema, name), theirs = document.property(rival, name);
    return theirs.impossible || ((document.possible_types(ours) & theirs.types() & kObject) == 0 &&
                                 rules_out(document, ours, theirs));
  });
}

}  // namespace

bool fits(Schema& document, const Json& value, const Conjunction& schema, bool formats) {
  const Descent descent;
  spend(10);
  if ((schema.types() & type_of(value)) == 0) return false;
  if (const Fork fork(schema); fork.branches) {
    const auto count = [&](bool with_formats) {
      return std::ranges::count_if(*fork.branches, [&](const Json& chosen) {
        return fits(document, value, document.branch(schema, fork, chosen), with_formats);
      });
    };
    return count(formats) > 0 && (!fork.exclusive || count(!formats) < 2);
  }
  for (const Json* constant : schema.all("const")) {
    if (!same_value(value, *constant)) return false;
  }
  for (const Json* list : schema.all("enum")) {
    const auto& values = list->get_ref<const Json::array_t&>();
    const bool is_its_own =
        std::less_equal()(values.data(), &value) && std::less()(&value, values.data() + values.size());
    if (!is_its_own &&
        std::ranges::none_of(values, [&](const Json& each) { return same_value(value, each); }))
      return false;
  }
  if (value.is_number()) return number_fits(value.get<long double>(), schema.number_range());
  if (value.is_string()) return text_fits(document, value.get_ref<const std::string&>(), schema, formats);
  if (value.is_object()) return members_fit(document, value, schema, formats);
  if (!value.is_array()) return true;
  for (size_t i = 0; i < value.size(); ++i) {
    if (!fits(document, value[i], document.item(schema, i), formats)) return false;
  }
  return count_fits(schema, value.size(), "minItems", "maxItems");
}

bool rules_out(Schema& document, const Conjunction& schema, const Conjunction& rival) {
  const Descent descent;
  if (const Fork fork(schema); fork.branches) {
    return std::ranges::all_of(*fork.branches, [&](const Json& chosen) {
      return rules_out(document, document.branch(schema, fork, chosen), rival);
    });
  }
  if (const auto values = schema.listed_values())
    return std::ranges::none_of(*values,
                                [&](const Json* value) { return fits(document, *value, rival, false); });
  if (const Fork fork(rival); fork.branches) {
    return std::ranges::all_of(*fork.branches, [&](const Json& chosen) {
      return rules_out(document, schema, document.branch(rival, fork, chosen));
    });
  }
  int shared = schema.intended_types() & rival.types();
  // A fraction may be written as 1.0.
  if ((schema.intended_types() & kNumber) != 0 && (rival.types() & kNumber) != 0) shared |= kNumber;
  if (const auto values = rival.listed_values()) {
    return std::ranges::none_of(*values, [&](const Json* value) {
      return (shared & type_of(*value)) != 0 && fits(document, *value, schema, false);
    });
  }
  if ((shared & kObject) != 0 && objects_differ(document, schema, rival)) shared &= ~kObject;
  if (shared == kString) {
    std::optional<Automaton> both = document.patterned_texts(schema);
    for (const Json* pattern : rival.all("pattern")) {
      if (both) both = *both & document.pattern(pattern->get<std::string>(), Reading::wide);
    }
    return both && both->empty();
  }
  return shared == 0;
}

}  // namespace troupe::grammar
