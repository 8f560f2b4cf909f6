#pragma once

#include <list>
#include <map>
#include <memory>
#include <string>

#include "runtime/drafts/match_index.h"
#include "runtime/request/request.h"

namespace troupe {

// Earlier answers, as a source of drafts. There is a shelf of them for each tenant, adapter and cache salt.
// Over the budget, the tenant that holds the most for its weight loses its least recent shelf.
class AnswerMemory {
 public:
  explicit AnswerMemory(size_t budget_bytes) : budget_bytes_(budget_bytes) {}

  // Null if there are none. The index becomes empty if its shelf is dropped later.
  std::shared_ptr<const MatchIndex> answers_for(const EngineRequest& request) const;
  void remember(const EngineRequest& request);
  void forget(const std::string& adapter);
  size_t bytes() const { return bytes_; }

 private:
  using Key = std::pair<std::string, std::string>;  // the adapter and the salt

  struct Shelf {
    Key key;
    std::shared_ptr<MatchIndex> answers = std::make_shared<MatchIndex>();
    size_t bytes = 0;
  };
  using Shelves = std::list<Shelf>;

  struct Tenant {
    Shelves shelves;  // the latest first
    std::map<Key, Shelves::iterator> by_key;
    size_t bytes = 0;
    double weight = 1;
  };

  void set_bytes(Tenant& tenant, Shelf& shelf, size_t bytes);
  void drop(Tenant& tenant, Shelves::iterator shelf);

  size_t budget_bytes_;
  size_t bytes_ = 0;
  std::map<std::string, Tenant> tenants_;
};

}  // namespace troupe
