#include "runtime/engine/victims.h"

#include <map>
#include <set>
#include <string_view>
#include <tuple>

namespace troupe {
namespace {

using Holdings = std::map<std::string_view, int>;  // by tenant

int needs_of(const Sequence& sequence, Shortage shortage) {
  return shortage == Shortage::places ? 1 : static_cast<int>(sequence.layout.pages_of(sequence.known()));
}

int needs_to_enter(const Sequence& waiting, Shortage shortage) {
  return needs_of(waiting, shortage) +
         (shortage == Shortage::pages && waiting.adapter ? waiting.adapter->pages : 0);
}

Holdings holdings_of(std::span<Sequence* const> batch, Shortage shortage) {
  Holdings held;
  std::set<std::pair<std::string_view, const AdapterEntry*>> counted;
  for (const Sequence* sequence : batch) {
    const std::string_view tenant = sequence->share.tenant;
    held[tenant] += needs_of(*sequence, shortage);
    if (shortage == Shortage::pages && sequence->adapter && counted.emplace(tenant, sequence->adapter).second)
      held[tenant] += sequence->adapter->pages;
  }
  return held;
}

bool outranks(const Sequence& waiting, const Sequence& running) {
  return running.request.priority > waiting.request.priority && running.share.tenant == waiting.share.tenant;
}

template <class Filter>
Sequence* first_to_give_way(std::span<Sequence* const> batch, Holdings& held, Filter may) {
  const auto rank = [&](const Sequence& sequence) {
    return std::tuple(held[sequence.share.tenant] / sequence.share.weight, sequence.request.priority,
                      sequence.arrival);
  };
  Sequence* victim = nullptr;
  for (Sequence* sequence : batch.subspan(batch.empty() ? 0 : 1)) {
    if (may(*sequence) && (victim == nullptr || rank(*sequence) > rank(*victim))) victim = sequence;
  }
  return victim;
}

}  // namespace

Sequence& victim_for_growth(std::span<Sequence* const> batch) {
  Holdings held = holdings_of(batch, Shortage::pages);
  Sequence* victim = first_to_give_way(batch, held, [](const Sequence&) { return true; });
  return victim ? *victim : *batch.front();
}

bool holds_fewer_pages(const Sequence& first, const Sequence& second, std::span<Sequence* const> batch) {
  Holdings held = holdings_of(batch, Shortage::pages);
  return held[first.share.tenant] / first.share.weight < held[second.share.tenant] / second.share.weight;
}

Sequence* victim_for(const Sequence& waiting, Shortage shortage, std::span<Sequence* const> batch) {
  Holdings held = holdings_of(batch, shortage);
  const double wanted =
      (held[waiting.share.tenant] + needs_to_enter(waiting, shortage)) / waiting.share.weight;
  return first_to_give_way(batch, held, [&](const Sequence& running) {
    if (running.share.tenant == waiting.share.tenant) return outranks(waiting, running);
    return (held[running.share.tenant] - needs_of(running, shortage)) / running.share.weight >= wanted;
  });
}

Sequence* own_victim_for(const Sequence& waiting, Shortage shortage, std::span<Sequence* const> batch) {
  Holdings alike;
  return first_to_give_way(batch, alike, [&](const Sequence& running) {
    const int needed =
        running.adapter == waiting.adapter ? needs_of(waiting, shortage) : needs_to_enter(waiting, shortage);
    return outranks(waiting, running) && needs_of(running, shortage) >= needed;
  });
}

}  // namespace troupe
