#include "runtime/grammar/schema_grammar.h"

#include <fmt/format.h>

#include <algorithm>

#include "runtime/common/error.h"
#include "runtime/grammar/fitting.h"

namespace troupe::grammar {
namespace {

constexpr int kCountedExtraKeys = 256;
constexpr int64_t kStepsForTypes = 500'000;

class Translator {
 public:
  Translator(const Json& schema, Notation notation, const Whitespace& whitespace)
      : document_(schema),
        speller_(rules_, whitespace),
        style_(notation == Notation::json    ? Style::json
               : notation == Notation::gemma ? Style::gemma
                                             : Style::parameters) {
    if (style_ == Style::parameters) text_parameters_ = text_parameters(schema);
  }

  std::string translate(bool arguments) {
    static const Json kAnObject = {{"type", "object"}};
    Conjunction schema = document_.root();
    if (arguments) schema = document_.with(std::move(schema), kAnObject);
    const Term root = value({std::move(schema), {}, style_});
    if (!root) refuse("no value that can be generated fits it");
    return rules_.with_root(*root);
  }

 private:
  struct Goal {
    Conjunction schema;
    std::vector<const Json*> rivals;  // other branches of a oneOf, which the value must not fit
    Style style;
    auto operator<=>(const Goal&) const = default;
  };
  struct Keys {
    std::set<std::string> tags;     // always written, since their constants tell this branch from a rival
    std::set<std::string> omitted;  // never written, since a rival requires them
  };
  struct Known {
    bool finished = false;
    Term term;  // until then: the name under which it has been used, if it has
  };

  Term value(const Goal& goal) {
    const Descent descent;
    spend(50 + 10 * std::ssize(goal.rivals));
    const auto [place, is_new] = known_.try_emplace(goal);
    Known& known = place->second;
    if (!is_new) {
      if (!known.finished && !known.term) known.term = rules_.reserve();
      return known.term;
    }
    const Term term = rules_.any_of(alternatives(goal));
    if (known.term && !term) refuse("$ref leads to a schema that contains itself and that no value fits");
    if (known.term) rules_.define(*known.term, *term);
    if (!known.term) known.term = term;
    known.finished = true;
    return known.term;
  }

  std::vector<std::string> alternatives(const Goal& goal) {
    std::vector<std::string> all;
    const auto offer = [&](Term term) {
      if (term) all.push_back(std::move(*term));
    };
    const Conjunction& schema = goal.schema;
    if (schema.types() == 0) return all;
    if (const Fork fork(schema); fork.branches) {
      for (const Json& chosen : *fork.branches) {
        Goal next{document_.branch(schema, fork, chosen), goal.rivals, goal.style};
        for (size_t i = 0; fork.exclusive && i < fork.branches->size(); ++i) {
          if (&(*fork.branches)[i] != &chosen) next.rivals.push_back(&(*fork.branches)[i]);
        }
        offer(value(next));
      }
      return all;
    }
    if (const auto values = schema.listed_values()) {
      for (const Json* listed : *values) {
        const auto fits_rival = [&](const Json* rival) {
          return fits(document_, *listed, document_.with({}, *rival), false);
        };
        if (fits(document_, *listed, schema) && std::ranges::none_of(goal.rivals, fits_rival))
          offer(speller_.constant(*listed, goal.style));
      }
      return all;
    }
    const Keys keys = keep_from_rivals(goal);
    const int types = schema.intended_types();
    if (types & kNull) offer(speller_.constant(nullptr, goal.style));
    if (types & kBoolean) offer(R"("true" | "false")");
    if (types & kNumber) offer(speller_.number(schema.number_range()));
    if (types & kString) {
      offer(speller_.text(document_.patterned_texts(schema), schema.at_least("minLength"),
                          schema.at_most("maxLength"), goal.style));
    }
    if (types & kArray) offer(array(schema, goal.style));
    if (types & kObject) offer(object(schema, keys, goal.style));
    return all;
  }

  Keys keep_from_rivals(const Goal& goal) {
    Keys keys;
    for (const Json* branch : goal.rivals) {
      const Conjunction rival = document_.with({}, *branch);
      const bool only_objects = (goal.schema.intended_types() & rival.types()) == kObject;
      const std::vector<std::string> names = only_objects ? goal.schema.names() : std::vector<std::string>();
      const auto tag = std::ranges::find_if(names, [&](const std::string& name) {
        const Conjunction ours = document_.property(goal.schema, name),
                          theirs = document_.property(rival, name);
        return ours.listed_values() && theirs.listed_values() && rules_out(document_, ours, theirs);
      });
      if (tag != names.end()) keys.tags.insert(*tag);
      if (tag != names.end() || rules_out(document_, goal.schema, rival)) continue;
      std::vector<std::string> only_theirs;
      std::ranges::set_difference(rival.required(), goal.schema.required(), std::back_inserter(only_theirs));
      if (only_theirs.empty() || !only_objects)
        document_.refuse_at(*branch, "oneOf's branch",
                            "may overlap another, which can't be ruled out; use anyOf");
      keys.omitted.insert(only_theirs[0]);
    }
    return keys;
  }

  Term array(const Conjunction& schema, Style style) {
    const int least = schema.at_least("minItems");
    std::optional<int> most = schema.at_most("maxItems");
    int listed = 1;  // at least the first, since it has no comma
    for (const char* keyword : {"prefixItems", "items"}) {
      for (const Json* list : schema.all(keyword))
        listed = std::max<int>(listed, list->is_array() ? list->size() : 0);
    }
    std::vector<std::string> items;  // the last may repeat
    while (std::ssize(items) < std::min(listed + 1, most.value_or(listed + 1))) {
      const Term item = value({document_.item(schema, items.size()), {}, style});
      if (item) items.push_back(*item);
      if (!item) most = items.size();
    }
    if (most && *most < least) return std::nullopt;

    const std::string comma = speller_.comma(style), gap = speller_.gap(style);
    std::string tail = gap + R"("]")";
    const std::string close = tail;
    if (std::ssize(items) > listed) {
      const std::string count =
          fmt::format("{{{},{}}}", std::max(least - listed, 0), most ? std::to_string(*most - listed) : "");
      tail = fmt::format("({}{}){} {}", comma, items.back(), count == "{0,}" ? "*" : count, close);
      items.pop_back();
    }
    for (int i = std::ssize(items) - 1; i >= 0; --i) {
      const std::string more = fmt::format("{}{} {}", i == 0 ? gap : comma, items[i], tail);
      tail = rules_.add(i < least ? more : fmt::format("{} | {}", more, close));
    }
    return R"("[" )" + tail;
  }

  Term member_value(const Conjunction& schema, const std::string& name, Style style) {
    if (style != Style::parameters) return value({schema, {}, style});
    const bool bare = text_parameters_.contains(name);
    const Term term = value({schema, {}, bare ? Style::parameter_text : Style::json});
    if (!term) return std::nullopt;
    return *term + ' ' + literal(bare ? "\n" : fmt::format("\n{}\n", kParameterEnd));
  }

  // A member whose key is none of `taken`. Each pattern gets the keys that no other could match.
  Term extra_member(const Conjunction& schema, const std::vector<std::string>& taken, Style style) {
    const Automaton every_text = Automaton::any_of({{0, kLastCharacter}});
    std::optional<Automaton> free = allowed_keys(document_.property_names(schema));
    if (!taken.empty()) free = free.value_or(every_text) - Automaton::listing(taken);

    std::set<std::string> patterns;
    for (const Json* listed : schema.all("patternProperties")) {
      for (const auto& item : listed->items()) patterns.insert(item.key());
    }
    std::vector<std::string> members;
    const auto offer = [&](const std::string* own) {
      std::optional<Automaton> keys = free;
      for (const std::string& pattern : patterns) {
        keys = &pattern == own ? keys.value_or(every_text) & document_.pattern(pattern, Reading::narrow)
                               : keys.value_or(every_text) - document_.pattern(pattern, Reading::wide);
      }
      Conjunction inner;
      for (const Json* part : schema.parts) {
        const Json* listed = own ? member(*part, "patternProperties") : nullptr;
        const Json* applies = listed ? member(*listed, *own) : nullptr;
        if (!applies) applies = member(*part, "additionalProperties");
        if (applies) inner = document_.with(std::move(inner), *applies);
      }
      const Term term = member_value(inner, "", style);
      if (const Term key = term ? speller_.key(keys, style) : std::nullopt) members.push_back(*key + *term);
    };
    for (const std::string& pattern : patterns) offer(&pattern);
    if (patterns.empty() || schema.has("additionalProperties")) offer(nullptr);
    return rules_.any_of(members);
  }

  std::optional<Automaton> allowed_keys(const Conjunction& names) {
    if (names.parts.empty() && !names.impossible) return std::nullopt;
    if ((names.types() & kString) == 0) return Automaton();
    if (const auto values = names.listed_values()) {
      std::vector<std::string> keys;
      for (const Json* key : *values) {
        if (key->is_string() && fits(document_, *key, names)) keys.push_back(key->get<std::string>());
      }
      return Automaton::listing(keys);
    }
    return document_.patterned_texts(names)
        .value_or(Automaton::any_of({{0, kLastCharacter}}))
        .with_length(names.at_least("minLength"), names.at_most("maxLength"));
  }

  struct Member {
    std::string term;
    bool required;
  };

  Term object(const Conjunction& schema, const Keys& keys, Style style) {
    std::set<std::string> required = schema.required();
    required.insert(keys.tags.begin(), keys.tags.end());
    const Conjunction allowed_names = document_.property_names(schema);
    std::vector<std::string> names = schema.names();
    std::vector<Member> members;
    for (const std::string& name : names) {
      const bool wanted = !keys.omitted.contains(name) && fits(document_, name, allowed_names);
      const Term term = wanted ? member_value(document_.property(schema, name), name, style) : std::nullopt;
      if (!term && required.contains(name)) return std::nullopt;
      if (term) members.push_back({rules_.add(*speller_.key(name, style) + *term), required.contains(name)});
    }
    names.insert(names.end(), keys.omitted.begin(), keys.omitted.end());
    const Term extra = schema.lists_its_keys() ? std::nullopt : extra_member(schema, names, style);
    const int least = schema.at_least("minProperties");
    // Keys that the model chooses may repeat, so together they count as one.
    if (least > std::ssize(members) + (extra ? 1 : 0) && (extra || !schema.has("additionalProperties")))
      document_.refuse_at(*schema.all("minProperties")[0], "minProperties",
                          "needs more keys than are listed");
    std::optional<int> most = schema.at_most("maxProperties");
    if (most && !extra && *most >= std::ssize(members)) most.reset();
    const Term body = members_in_order(members, extra, least, most, style);
    return body && style != Style::parameters ? Term(R"("{" )" + *body) : body;
  }

  // `rests[count]` is what may follow once `count` members are written. Without maxProperties, its last entry
  // stands for any higher count too.
  Term members_in_order(const std::vector<Member>& members, const Term& extra, int least,
                        std::optional<int> most, Style style) {
    const int size = static_cast<int>(members.size());
    const int top = std::min(size, most ? *most : std::max(least, 1));
    const std::string comma = speller_.comma(style), gap = speller_.gap(style);
    const std::string close = style == Style::parameters ? R"("")" : gap + R"("}")";
    std::vector<Term> rests(top + 1);
    for (int count = 0; count <= top; ++count) {
      std::vector<std::string> endings;
      if (count >= least) endings.push_back(close);
      if (extra && count + 1 >= least && count < most.value_or(count + 1)) {
        const std::string more =
            most ? fmt::format("{{0,{}}}", std::min(*most - count - 1, kCountedExtraKeys)) : "*";
        endings.push_back(
            fmt::format("{0}{1} ({2}{1}){3} {4}", count == 0 ? gap : comma, *extra, comma, more, close));
      }
      rests[count] = rules_.any_of(endings);
    }
    for (int i = size - 1; i >= 0; --i) {
      for (int count = 0; count <= std::min(i, top); ++count) {
        spend(10);
        std::vector<std::string> ways;
        const Term& after = rests[std::min(count + 1, top)];
        if (after && (count < top || !most))
          ways.push_back(fmt::format("{}{} {}", count == 0 ? gap : comma, members[i].term, *after));
        if (!members[i].required && rests[count]) ways.push_back(*rests[count]);
        rests[count] = rules_.any_of(ways);
      }
    }
    return rests[0];
  }

  Schema document_;
  Rules rules_;
  Speller speller_;
  Style style_;
  TextParameters text_parameters_;
  std::map<Goal, Known> known_;
};

}  // namespace

std::string schema_grammar(const Json& schema, Notation notation, const Whitespace& whitespace,
                           bool arguments) {
  return Translator(schema, notation, whitespace).translate(arguments || notation == Notation::xml);
}

TextParameters text_parameters(const Json& schema) try {
  const Effort effort(kStepsForTypes);
  Schema document(schema, /*screens=*/false);
  const Conjunction root = document.root();
  TextParameters parameters;
  // A branch may give a parameter other types. JSON is right for any.
  if (Fork(root).branches) return parameters;
  for (const std::string& name : root.names()) {
    const int types = document.possible_types(document.property(root, name));
    if ((types & ~kNull) == kString && !name.empty()) parameters[name] = (types & kNull) != 0;
  }
  return parameters;
} catch (const Error&) {
  return {};
}

}  // namespace troupe::grammar
