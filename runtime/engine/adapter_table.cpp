#include "runtime/engine/adapter_table.h"

namespace troupe {

using Place = AdapterEntry::Place;

AdapterEntry& AdapterTable::add_request(const std::string& content) {
  const auto [found, added] = entries_.try_emplace(content);
  if (added) found->second = {.content = content, .serial = ++serials_};
  ++found->second.requests;
  return found->second;
}

void AdapterTable::remove_request(AdapterEntry& entry) {
  --entry.requests;
  tidy(entry);
}

void AdapterTable::ask_for(AdapterEntry& entry) {
  if (entry.place != Place::absent) return;
  entry.place = Place::asked_for;
  events_.wanted_adapters.push_back(entry.content);
}

void AdapterTable::provide(const std::string& content, std::shared_ptr<const Pack> pack) {
  const auto found = entries_.find(content);
  if (found == entries_.end() || found->second.at_hand()) return;
  AdapterEntry& entry = found->second;
  entry.place = Place::in_hand;
  entry.pages = static_cast<int>((pack->tiles.size() + page_bytes_ - 1) / page_bytes_);
  entry.directory = pack->directory;
  entry.invocation = pack->invocation;
  entry.pack = std::move(pack);
}

void AdapterTable::start_copy(AdapterEntry& entry) {
  pool_.place_adapter(entry.content, entry.pages);
  entry.place = Place::copying;
  new_copies_.push_back({entry.pack, pool_.pages_of(entry.content)});
  copying_.push_back(&entry);
}

bool AdapterTable::finish_copies(uint64_t total) {
  const bool news = finished_copies_ < total;
  for (; finished_copies_ < total; ++finished_copies_) {
    AdapterEntry& entry = *copying_.front();
    copying_.pop_front();
    entry.place = Place::resident;
    entry.pack.reset();
    pool_.unpin(entry.content);
    std::erase(events_.evicted_adapters, entry.content);
    events_.loaded_adapters.push_back(entry.content);
    tidy(entry);
  }
  return news;
}

void AdapterTable::forget(const std::string& content) {
  AdapterEntry& entry = add_request(content);  // its prefixes may have outlived its entry
  entry.forgotten = true;
  remove_request(entry);
}

void AdapterTable::on_eviction(const std::string& content) {
  std::erase(events_.loaded_adapters, content);
  events_.evicted_adapters.push_back(content);
  const auto found = entries_.find(content);
  found->second.place = Place::absent;
  if (found->second.requests == 0) entries_.erase(found);
}

void AdapterTable::tidy(AdapterEntry& entry) {
  if (entry.requests > 0 || entry.place == Place::copying) return;
  const std::string content = entry.content;  // both branches may erase the entry
  const bool resident = entry.place == Place::resident;
  if (entry.forgotten) pool_.drop_adapter(content);
  if (!resident) entries_.erase(content);
}

}  // namespace troupe
