#include "runtime/memory/pool.h"

#include <rapidcheck.h>

#include <catch2/catch.hpp>
#include <map>
#include <set>

namespace troupe {
namespace {

PrefixKey key_of(int number) { return sha256(std::to_string(number)); }

// A user of the pool who remembers what it wrote to each page.
class PoolUser {
 public:
  explicit PoolUser(int pages) : pool_(pages, [this](const std::string& adapter) { on_eviction(adapter); }) {}

  void act(int action, int choice) {
    const std::string adapter = "adapter " + std::to_string(choice % 5);
    switch (action % 6) {
      case 0:
        return take(std::nullopt);
      case 1:
        return take(choice % 8);
      case 2:
        return release(choice);
      case 3:
        return use_adapter(adapter, 1 + choice % 4);
      case 4:
        if (pins_.contains(adapter) && pins_[adapter] > 0) unpin(adapter);
        return;
      default:
        if (!pins_.contains(adapter) || pins_[adapter] == 0) pool_.drop_adapter(adapter);
    }
  }

  void check() {
    pool_.audit();
    std::set<PageId> in_use;
    for (const auto& [page, content] : held_) {
      RC_ASSERT(written_[page] == content);
      in_use.insert(page);
    }
    RC_ASSERT(pool_.use().kv == std::ssize(in_use));
    for (const auto& [adapter, pins] : pins_) {
      for (const PageId page : pool_.pages_of(adapter)) {
        RC_ASSERT(written_[page] == adapter);
        if (pins > 0) in_use.insert(page);
      }
    }
    RC_ASSERT(pool_.available() == pool_.size() - std::ssize(in_use));
  }

  // Whatever has happened, one request can then have the whole pool.
  void let_go_and_take_all() {
    while (!held_.empty()) release(0);
    for (auto& [adapter, pins] : pins_) {
      while (pins > 0) unpin(adapter);
    }
    for (int page = 0; page < pool_.size(); ++page) take(std::nullopt);
    RC_ASSERT(pool_.use().kv == pool_.size());
    RC_ASSERT(pins_.empty());
  }

 private:
  void on_eviction(const std::string& adapter) {
    RC_ASSERT(pins_.at(adapter) == 0);
    pins_.erase(adapter);
  }

  void take(std::optional<int> prefix) {
    const std::string content =
        prefix ? "prefix " + std::to_string(*prefix) : "private " + std::to_string(++writes_);
    std::optional<PageId> page = prefix ? pool_.hold_prefix(key_of(*prefix)) : std::nullopt;
    if (!page) {
      if (pool_.available() == 0) return;
      page = pool_.take_page();
      written_[*page] = content;
      if (prefix) pool_.publish_prefix(*page, key_of(*prefix), "adapter " + std::to_string(*prefix));
    }
    held_.emplace_back(*page, content);
  }

  void release(int choice) {
    if (held_.empty()) return;
    const auto chosen = held_.begin() + choice % std::ssize(held_);
    pool_.release({&chosen->first, 1});
    held_.erase(chosen);
  }

  void use_adapter(const std::string& adapter, int pages) {
    if (pins_.contains(adapter)) {
      pool_.pin(adapter);
    } else {
      if (pool_.available() < pages) return;
      pool_.place_adapter(adapter, pages);
      for (const PageId page : pool_.pages_of(adapter)) written_[page] = adapter;
    }
    ++pins_[adapter];
  }

  void unpin(const std::string& adapter) {
    pool_.unpin(adapter);
    --pins_[adapter];
  }

  Pool pool_;
  std::map<PageId, std::string> written_;
  std::vector<std::pair<PageId, std::string>> held_;
  std::map<std::string, int> pins_;
  int writes_ = 0;
};

TEST_CASE("no page is lost, or given away while in use") {
  CHECK(rc::check([] {
    PoolUser user(*rc::gen::inRange(1, 24));
    const auto count = *rc::gen::inRange<size_t>(0, 400);
    const auto bytes = rc::gen::resize(100, rc::gen::arbitrary<std::pair<uint8_t, uint8_t>>());
    for (const auto& [action, choice] :
         *rc::gen::container<std::vector<std::pair<uint8_t, uint8_t>>>(count, bytes)) {
      user.act(action, choice);
      user.check();
    }
    user.let_go_and_take_all();
  }));
}

TEST_CASE("a page that is computed again takes the place of its idle copy, but not of a held one") {
  Pool pool(3, [](const std::string&) {});
  const std::vector<PageId> pages = {pool.take_page(), pool.take_page(), pool.take_page()};
  pool.publish_prefix(pages[0], key_of(1), "");
  pool.release({pages.data(), 1});
  pool.publish_prefix(pages[1], key_of(1), "");
  pool.publish_prefix(pages[2], key_of(1), "");
  CHECK(pool.hold_prefix(key_of(1)) == pages[1]);
  CHECK(pool.use().free == 1);
  pool.audit();
}

TEST_CASE("eviction weighs prefixes against adapters") {
  std::vector<std::string> evicted;
  Pool pool(2, [&](const std::string& adapter) { evicted.push_back(adapter); });
  pool.place_adapter("older", 1);
  pool.unpin("older");
  const PageId page = pool.take_page();
  pool.publish_prefix(page, key_of(1), "");
  pool.release({&page, 1});

  SECTION("a prefix that never came again goes before an older adapter") {
    CHECK(pool.take_page() == page);
    CHECK(evicted.empty());
  }
  SECTION("one that did outlasts it") {
    REQUIRE(pool.hold_prefix(key_of(1)) == page);
    pool.release({&page, 1});
    CHECK(pool.take_page() != page);
    CHECK(evicted == std::vector<std::string>{"older"});
  }
}

}  // namespace
}  // namespace troupe
