#pragma once
// Sets of texts, as deterministic automata over Unicode's characters. Unlike grammars they can be
// intersected, which a string with a pattern, a format and a length needs.

#include <map>
#include <optional>
#include <string_view>
#include <tuple>
#include <vector>

#include "runtime/grammar/effort.h"

namespace troupe::grammar {

inline constexpr char32_t kLastCharacter = 0x10FFFF;

struct Range {
  char32_t first = 0;
  char32_t last = 0;
  auto operator<=>(const Range&) const = default;
};
// A set of characters, as sorted ranges of which none touches the next.
using Characters = std::vector<Range>;

Characters sorted(Characters ranges);
Characters complement(const Characters& set);
Characters without(const Characters& set, const Characters& unwanted);
bool holds(const Characters& set, char32_t character);

class Automaton {
 public:
  template <class Target>
  using Edges = std::vector<std::pair<Range, Target>>;  // in order, and disjoint
  struct State {
    bool accepts = false;
    Edges<int> edges;
    auto operator<=>(const State&) const = default;
  };

  // `visit(key, edges)` lists the edges of the state that a key stands for, and says whether it accepts.
  template <class Key, class Visit>
  static Automaton explore(const Key& start, Visit visit) {
    std::map<Key, int> numbers{{start, 0}};
    std::vector<const Key*> keys{&numbers.begin()->first};
    Automaton result;
    while (result.states_.size() < keys.size()) {
      Edges<Key> edges;
      State state{visit(*keys[result.states_.size()], edges)};
      spend(50 + 10 * std::ssize(edges));
      for (auto& [range, key] : edges) {
        const auto [place, is_new] = numbers.try_emplace(std::move(key), keys.size());
        if (is_new) keys.push_back(&place->first);
        state.edges.emplace_back(range, place->second);
      }
      result.states_.push_back(std::move(state));
    }
    result.drop_dead_ends();
    return result;
  }
  static Automaton any_of(const Characters& set);  // texts of these characters alone
  static Automaton listing(const std::vector<std::string>& texts);

  // The first is the start. From each, some state that accepts can be reached.
  const std::vector<State>& states() const { return states_; }
  bool empty() const { return states_.empty(); }
  bool accepts(std::string_view text) const;
  // Grows with the number of its edges, and so tells what a copy costs.
  int64_t size() const;
  auto operator<=>(const Automaton&) const = default;

  Automaton operator&(const Automaton& other) const { return combine(other, true); }
  Automaton operator-(const Automaton& other) const { return combine(other, false); }
  Automaton with_length(int least, std::optional<int> most) const;

 private:
  Automaton combine(const Automaton& other, bool wanted) const;
  void drop_dead_ends();

  std::vector<State> states_;
};

}  // namespace troupe::grammar
