#include "runtime/drafts/answer_memory.h"

#include <algorithm>

namespace troupe {
namespace {

// A full shelf keeps its later half. Indexing that again takes about a millisecond.
constexpr size_t kShelfTokens = 1 << 16;
constexpr size_t kLongestAnswer = 1 << 13;
constexpr size_t kBytesOfEmptyShelf = 512;

}  // namespace

std::shared_ptr<const MatchIndex> AnswerMemory::answers_for(const EngineRequest& request) const {
  const auto tenant = tenants_.find(request.tenant);
  if (tenant == tenants_.end()) return nullptr;
  const auto shelf = tenant->second.by_key.find({request.adapter, request.cache_salt});
  return shelf == tenant->second.by_key.end() ? nullptr : shelf->second->answers;
}

void AnswerMemory::remember(const EngineRequest& request) {
  const std::span answer = std::span(request.tokens).subspan(request.prompt_length);
  if (answer.size() < 2) return;
  Tenant& tenant = tenants_[request.tenant];
  tenant.weight = request.tenant_weight;
  const auto [entry, is_new] = tenant.by_key.try_emplace({request.adapter, request.cache_salt});
  if (is_new) entry->second = tenant.shelves.insert(tenant.shelves.end(), {entry->first});
  tenant.shelves.splice(tenant.shelves.begin(), tenant.shelves, entry->second);

  MatchIndex& answers = *entry->second->answers;
  if (answers.text().size() + kLongestAnswer >= kShelfTokens) {
    MatchIndex later;
    later.append(std::span(answers.text()).last(kShelfTokens / 2));
    answers = std::move(later);
  }
  answers.append({&MatchIndex::kBreak, 1});
  answers.append(answer.first(std::min(answer.size(), kLongestAnswer)));
  set_bytes(tenant, *entry->second,
            kBytesOfEmptyShelf + answers.bytes() + request.tenant.size() + 2 * request.cache_salt.size());

  while (bytes_ > budget_bytes_) {
    const auto fullest = std::ranges::max_element(tenants_, {}, [](const auto& each) {
      return static_cast<double>(each.second.bytes) / each.second.weight;
    });
    drop(fullest->second, std::prev(fullest->second.shelves.end()));
    if (fullest->second.shelves.empty()) tenants_.erase(fullest);
  }
}

void AnswerMemory::forget(const std::string& adapter) {
  for (auto& [name, tenant] : tenants_) {
    auto shelf = tenant.by_key.lower_bound({adapter, ""});
    while (shelf != tenant.by_key.end() && shelf->first.first == adapter) drop(tenant, (shelf++)->second);
  }
  std::erase_if(tenants_, [](const auto& each) { return each.second.shelves.empty(); });
}

void AnswerMemory::set_bytes(Tenant& tenant, Shelf& shelf, size_t bytes) {
  tenant.bytes += bytes - shelf.bytes;
  bytes_ += bytes - shelf.bytes;
  shelf.bytes = bytes;
}

void AnswerMemory::drop(Tenant& tenant, Shelves::iterator shelf) {
  set_bytes(tenant, *shelf, 0);
  *shelf->answers = {};  // a running request may still point at them
  tenant.by_key.erase(shelf->key);
  tenant.shelves.erase(shelf);
}

}  // namespace troupe
