#pragma once
// Reads a JSON Schema of any draft from 4 on. Whatever can't be enforced is refused by its keyword and place.

#include <set>
#include <unordered_map>

#include "runtime/common/json.h"
#include "runtime/grammar/numbers.h"
#include "runtime/grammar/regex.h"

namespace troupe::grammar {

// Bits of a set.
enum Type { kNull = 1, kBoolean = 2, kWhole = 4, kFraction = 8, kString = 16, kArray = 32, kObject = 64 };
inline constexpr int kNumber = kWhole | kFraction;
inline constexpr int kAnyType = 127;

int type_of(const Json& value);

// Subschemas that a value must all fit. What $ref and allOf name is among them.
struct Conjunction {
  std::vector<const Json*> parts;  // objects
  std::set<const Json*> decided;   // lists of anyOf and oneOf, of which a branch is among the parts
  bool impossible = false;         // one was `false`

  auto operator<=>(const Conjunction&) const = default;
  // The keyword's value in each part that has it.
  std::vector<const Json*> all(const char* keyword) const;
  bool has(const char* keyword) const { return !all(keyword).empty(); }
  int at_least(const char* keyword) const;
  std::optional<int> at_most(const char* keyword) const;

  // As far as `type` says.
  int types() const;
  // Without `type`, the keywords show which types the author had in mind.
  int intended_types() const;
  // The values that its first `const` or `enum` lists.
  std::optional<std::vector<const Json*>> listed_values() const;
  NumberRange number_range() const;
  std::set<std::string> required() const;
  // The names under `properties`, in order, and then other required ones.
  std::vector<std::string> names() const;
  // It lists properties, and says nothing of others. We then write no others.
  bool lists_its_keys() const;
};

// The first anyOf or oneOf that is not decided.
struct Fork {
  const Json* branches = nullptr;
  bool exclusive = false;
  explicit Fork(const Conjunction& schema);
};

class Schema {
 public:
  // `document` must outlive this. Unless it `screens`, it passes over keywords that can't be enforced.
  explicit Schema(const Json& document, bool screens = true);

  Conjunction root() { return with({}, document_); }
  Conjunction with(Conjunction schema, const Json& more);
  Conjunction branch(Conjunction schema, const Fork& fork, const Json& chosen);
  Conjunction property(const Conjunction& object, const std::string& name);
  Conjunction item(const Conjunction& array, size_t index);
  Conjunction property_names(const Conjunction& object);

  const Automaton& pattern(const std::string& text, Reading reading);
  // What the patterns and formats allow, or nothing if there are none.
  std::optional<Automaton> patterned_texts(const Conjunction& schema);

  // The types that some branch of anyOf or oneOf allows. Other keywords may rule out more of them.
  int possible_types(const Conjunction& schema);

  [[noreturn]] void refuse_at(const Json& node, std::string_view keyword, std::string_view complaint) const;

 private:
  void index(const Json& node, const Json& base);
  void add(Conjunction& schema, const Json& node, std::vector<const Json*>& path);
  bool screen(const Json& node) const;
  const Json& target_of(const Json& node) const;

  const Json& document_;
  bool screens_;
  bool has_prefix_items_;                               // in its draft
  std::unordered_map<const Json*, const Json*> bases_;  // what the pointer of each $ref starts from
  std::map<std::pair<std::string, Reading>, Automaton> patterns_;
  std::map<std::string, std::optional<Automaton>> formats_;
};

// Null if absent.
const Json* member(const Json& object, std::string_view key);

}  // namespace troupe::grammar
