#include "runtime/grammar/regex.h"

#include <algorithm>
#include <set>

#include "runtime/grammar/regex_syntax.h"

namespace troupe::grammar {
namespace {

using Kind = RegexNode::Kind;

// Built from its end, so that each part is made knowing what follows it.
class Nondeterministic {
 public:
  Nondeterministic(const RegexNode& pattern, bool open_start, bool open_end) : open_end_(open_end) {
    states_.push_back(open_end ? State{Kind::characters, &everything_, {kMatched}} : State{});
    start_ = build(pattern, kMatched);
    if (!open_start) return;
    const int loop = add({Kind::choice, nullptr, {start_}});
    const int skip = add({Kind::characters, &everything_, {loop}});
    states_[start_ = loop].next.push_back(skip);
  }

  Automaton determinise() {
    marks_.resize(2 * states_.size());
    return Automaton::explore(closure({start_}, true), [&](const Key& key, Automaton::Edges<Key>& edges) {
      std::set<char32_t> bounds;
      for (const int state : key.second) {
        spend(10 * std::ssize(*states_[state].set));
        for (const Range& range : *states_[state].set) bounds.insert({range.first, range.last + 1});
      }
      for (auto bound = bounds.begin(); bound != bounds.end() && std::next(bound) != bounds.end(); ++bound) {
        spend(2 * std::ssize(key.second));
        std::vector<int> targets;
        for (const int state : key.second) {
          if (holds(*states_[state].set, *bound)) targets.push_back(states_[state].next[0]);
        }
        if (!targets.empty()) edges.push_back({{*bound, *std::next(bound) - 1}, closure(targets, false)});
      }
      return key.first;
    });
  }

 private:
  struct State {
    Kind kind = Kind::choice;  // or characters, start or end
    const Characters* set = nullptr;
    std::vector<int> next;
  };
  using Key = std::pair<bool, std::vector<int>>;  // whether it accepts, and the states that take a character
  static constexpr int kMatched = 0;

  int add(State state) {
    spend(20);
    states_.push_back(std::move(state));
    return static_cast<int>(states_.size()) - 1;
  }

  int build(const RegexNode& node, int next) {
    spend(1);
    if (node.kind == Kind::sequence) {
      for (auto part = node.parts.rbegin(); part != node.parts.rend(); ++part) next = build(*part, next);
      return next;
    }
    if (node.kind == Kind::repeat) return build_repeat(node, next);
    if (node.kind != Kind::choice) return add({node.kind, &node.set, {next}});
    State fork;
    for (const RegexNode& part : node.parts) fork.next.push_back(build(part, next));
    return add(std::move(fork));
  }

  int build_repeat(const RegexNode& node, int exit) {
    int next = exit;
    if (!node.most) {
      next = add({Kind::choice, nullptr, {exit}});
      const int body = build(node.parts[0], next);
      states_[next].next.push_back(body);
    }
    for (int count = node.least; count < node.most.value_or(0); ++count)
      next = add({Kind::choice, nullptr, {build(node.parts[0], next), exit}});
    for (int count = 0; count < node.least; ++count) next = build(node.parts[0], next);
    return next;
  }

  // A state is visited at most twice: before a `$` has been passed, and after, when no character can follow.
  Key closure(const std::vector<int>& from, bool at_start) {
    Key key;
    std::vector<std::pair<int, bool>> pending;
    spend(std::ssize(from));
    pending.reserve(from.size());
    for (const int state : from) pending.emplace_back(state, false);
    for (++mark_; !pending.empty(); spend(3)) {
      const auto [number, ended] = pending.back();
      pending.pop_back();
      if (std::exchange(marks_[2 * number + ended], mark_) == mark_) continue;
      if (number == kMatched && open_end_ && !ended) return {true, {kMatched}};
      key.first |= number == kMatched;
      const State& state = states_[number];
      if (state.kind == Kind::characters) {
        if (!ended) key.second.push_back(number);
      } else if (state.kind != Kind::start || at_start) {
        spend(std::ssize(state.next));
        for (const int next : state.next) pending.emplace_back(next, ended || state.kind == Kind::end);
      }
    }
    std::ranges::sort(key.second);
    return key;
  }

  const Characters everything_ = {{0, kLastCharacter}};
  bool open_end_;
  std::vector<State> states_;
  int start_ = 0;
  std::vector<int> marks_;
  int mark_ = 0;
};

Automaton compile(std::string_view pattern, Reading reading, bool anywhere) {
  const Regex regex = parse_regex(pattern, reading);
  Automaton result = Nondeterministic(regex.body, anywhere, anywhere).determinise();
  for (const auto& [wanted, ahead] : regex.lookaheads) {
    const Automaton texts = Nondeterministic(ahead, false, true).determinise();
    result = wanted ? result & texts : result - texts;
  }
  return result;
}

}  // namespace

Automaton whole_match(std::string_view pattern) { return compile(pattern, Reading::narrow, false); }

Automaton any_match(std::string_view pattern, Reading reading) { return compile(pattern, reading, true); }

}  // namespace troupe::grammar
