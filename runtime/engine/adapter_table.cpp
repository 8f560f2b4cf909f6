#include "runtime/engine/adapter_table.h"

namespace troupe {

using Place = AdapterEntry::Place;
using Welcome = AdapterEntry::Welcome;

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

bool AdapterTable::welcome(AdapterEntry& entry) {
  if (entry.place != Place::absent || entry.welcome == Welcome::declined) return false;
  if (std::exchange(entry.welcome, Welcome::open) == Welcome::none)
    events_.welcome_adapters.push_back(entry.content);
  return true;
}

void AdapterTable::decline(const std::string& content) {
  if (const auto found = entries_.find(content); found != entries_.end())
    found->second.welcome = Welcome::declined;
}

void AdapterTable::provide(const std::string& content, std::shared_ptr<const Pack> pack) {
  const auto found = entries_.find(content);
  if (found == entries_.end() || found->second.place >= Place::landing) return;
  AdapterEntry& entry = found->second;
  entry.place = Place::in_hand;
  entry.pages = pages_for_tiles(pack->tiles.size());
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
    make_resident(entry);
    entry.pack.reset();
    pool_.unpin(entry.content);
    tidy(entry);
  }
  return news;
}

std::vector<PageId> AdapterTable::lend_pages(const std::string& content, int pages) {
  const auto found = entries_.find(content);
  if (found == entries_.end() || found->second.place != Place::asked_for) return {};
  AdapterEntry& entry = found->second;
  pool_.place_adapter(content, pages);
  entry.place = Place::landing;
  entry.pages = pages;
  entry.lent = true;
  ++loans_;
  return pool_.pages_of(content);
}

void AdapterTable::mark_landed(const std::string& content, kernels::PackDirectory directory,
                               std::vector<TokenId> invocation) {
  AdapterEntry& entry = entries_.at(content);
  entry.directory = std::move(directory);
  entry.invocation = std::move(invocation);
  make_resident(entry);
}

void AdapterTable::return_pages(const std::string& content) {
  const auto found = entries_.find(content);
  if (found == entries_.end() || !std::exchange(found->second.lent, false)) return;
  --loans_;
  pool_.unpin(content);
  // Absent again, it is asked for anew if a request still waits.
  if (found->second.place == Place::landing) return pool_.drop_adapter(content);
  tidy(found->second);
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
  found->second.welcome = Welcome::none;
  if (found->second.requests == 0) entries_.erase(found);
}

void AdapterTable::make_resident(AdapterEntry& entry) {
  entry.place = Place::resident;
  std::erase(events_.evicted_adapters, entry.content);
  events_.loaded_adapters.push_back(entry.content);
}

void AdapterTable::tidy(AdapterEntry& entry) {
  if (entry.requests > 0 || entry.place == Place::copying || entry.lent) return;
  const std::string content = entry.content;  // both branches may erase the entry
  const bool resident = entry.place == Place::resident;
  if (entry.forgotten) pool_.drop_adapter(content);
  if (!resident) entries_.erase(content);
}

}  // namespace troupe
