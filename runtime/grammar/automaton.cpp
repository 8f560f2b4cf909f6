#include "runtime/grammar/automaton.h"

#include <algorithm>

#include "runtime/text/unicode/unicode.h"

namespace troupe::grammar {
namespace {

constexpr int kDead = -1;

// Where the character leads, and the last one that leads there too.
std::pair<int, char32_t> follow(const Automaton::Edges<int>& edges, char32_t character) {
  const auto edge =
      std::ranges::lower_bound(edges, character, {}, [](const auto& each) { return each.first.last; });
  if (edge == edges.end()) return {kDead, kLastCharacter};
  if (edge->first.first > character) return {kDead, edge->first.first - 1};
  return {edge->second, edge->first.last};
}

}  // namespace

Characters sorted(Characters ranges) {
  spend(5 * std::ssize(ranges));
  std::ranges::sort(ranges);
  Characters set;
  for (const Range& range : ranges) {
    if (set.empty() || range.first > set.back().last + 1) set.push_back(range);
    set.back().last = std::max(set.back().last, range.last);
  }
  return set;
}

Characters complement(const Characters& set) {
  Characters rest;
  char32_t next = 0;
  for (const Range& range : set) {
    if (range.first > next) rest.push_back({next, range.first - 1});
    next = range.last + 1;
  }
  if (next <= kLastCharacter) rest.push_back({next, kLastCharacter});
  return rest;
}

Characters without(const Characters& set, const Characters& unwanted) {
  Characters outside = complement(set);
  outside.insert(outside.end(), unwanted.begin(), unwanted.end());
  return complement(sorted(std::move(outside)));
}

bool holds(const Characters& set, char32_t character) {
  const auto range = std::ranges::lower_bound(set, character, {}, &Range::last);
  return range != set.end() && range->first <= character;
}

Automaton Automaton::any_of(const Characters& set) {
  return explore(0, [&](int, Edges<int>& edges) {
    for (const Range& range : set) edges.emplace_back(range, 0);
    return true;
  });
}

Automaton Automaton::listing(const std::vector<std::string>& texts) {
  std::vector<std::pair<bool, std::map<char32_t, int>>> trie(1);
  for (const std::string& text : texts) {
    spend(20 * std::ssize(text));
    int node = 0;
    for (size_t position = 0; position < text.size();) {
      node = trie[node].second.try_emplace(unicode::next(text, position), trie.size()).first->second;
      if (node == std::ssize(trie)) trie.emplace_back();
    }
    trie[node].first = true;
  }
  return explore(0, [&](int node, Edges<int>& edges) {
    for (const auto& [character, child] : trie[node].second) edges.push_back({{character, character}, child});
    return trie[node].first;
  });
}

bool Automaton::accepts(std::string_view text) const {
  spend(1 + std::ssize(text));
  int state = empty() ? kDead : 0;
  for (size_t position = 0; position < text.size() && state != kDead;)
    state = follow(states_[state].edges, unicode::next(text, position)).first;
  return state != kDead && states_[state].accepts;
}

int64_t Automaton::size() const {
  int64_t edges = 0;
  for (const State& state : states_) edges += 10 + std::ssize(state.edges);
  return edges;
}

Automaton Automaton::combine(const Automaton& other, bool wanted) const {
  if (empty()) return {};
  using Pair = std::pair<int, int>;
  const State dead;
  return explore(Pair(0, other.empty() ? kDead : 0), [&](const Pair& key, Edges<Pair>& edges) {
    const State& theirs = key.second == kDead ? dead : other.states_[key.second];
    spend(std::ssize(states_[key.first].edges) + std::ssize(theirs.edges));
    for (const auto& [range, target] : states_[key.first].edges) {
      for (char32_t first = range.first; first <= range.last;) {
        const auto [their_target, last] = follow(theirs.edges, first);
        if (their_target != kDead || !wanted)
          edges.push_back({{first, std::min(last, range.last)}, {target, their_target}});
        first = last + 1;
      }
    }
    return states_[key.first].accepts && theirs.accepts == wanted;
  });
}

Automaton Automaton::with_length(int least, std::optional<int> most) const {
  if (empty()) return {};
  using Counted = std::pair<int, int>;
  return explore(Counted(0, 0), [&](const Counted& key, Edges<Counted>& edges) {
    const auto [state, length] = key;
    if (!most || length < *most) {
      for (const auto& [range, target] : states_[state].edges)
        edges.push_back({range, {target, most || length < least ? length + 1 : length}});
    }
    return states_[state].accepts && length >= least;
  });
}

void Automaton::drop_dead_ends() {
  std::vector<std::vector<int>> sources(states_.size());
  std::vector<int> pending;
  for (int state = 0; state < std::ssize(states_); ++state) {
    for (const auto& [range, target] : states_[state].edges) sources[target].push_back(state);
    if (states_[state].accepts) pending.push_back(state);
  }
  std::vector<int> numbers(states_.size(), kDead);
  while (!pending.empty()) {
    const int state = pending.back();
    pending.pop_back();
    if (std::exchange(numbers[state], 0) == kDead)
      pending.insert(pending.end(), sources[state].begin(), sources[state].end());
  }
  std::vector<State> live;
  for (size_t state = 0; state < states_.size(); ++state) {
    if (numbers[state] == kDead) continue;
    numbers[state] = static_cast<int>(live.size());
    live.push_back(std::move(states_[state]));
  }
  for (State& state : live) {
    for (auto& edge : state.edges) edge.second = numbers[edge.second];
    std::erase_if(state.edges, [](const auto& edge) { return edge.second == kDead; });
  }
  states_ = std::move(live);
}

}  // namespace troupe::grammar
