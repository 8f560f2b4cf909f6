#include <catch2/catch.hpp>

#include "runtime/common/error.h"
#include "runtime/store/ledger.h"
#include "runtime/store/store.h"
#include "tests/support/files.h"

namespace troupe {
namespace {

struct Releases {
  int64_t release(Placing placing = Placing::replace, const std::string& name = "sql") {
    return store.add({name, store.put(std::to_string(++made)), "test", placing}).version;
  }

  Traffic traffic() const {
    Traffic shares;
    for (const StoredVersion& each : store.live("sql")) shares[each.version] = each.traffic;
    return shares;
  }

  std::vector<int64_t> kept() const {
    std::vector<int64_t> numbers;
    for (const StoredVersion& each : store.kept("sql")) numbers.push_back(each.version);
    return numbers;
  }

  test::TempFolder folder;
  Store store{folder.path()};
  int made = 0;
};

TEST_CASE_METHOD(Releases, "a rollback goes to the version that was live before, never to a rejected one") {
  release();
  release();
  CHECK(store.roll_back("sql").version == 1);
  CHECK(release() == 3);
  CHECK(store.roll_back("sql").version == 1);
  CHECK_THROWS_WITH(store.roll_back("sql"), Catch::Contains("no earlier version"));
}

TEST_CASE_METHOD(Releases, "a staged version answers nothing until it is given traffic") {
  release(Placing::stage);
  CHECK(traffic().empty());
  release();
  release(Placing::stage);
  CHECK(traffic() == Traffic{{2, 1}});
  store.set_traffic("sql", {{2, 30}, {3, 10}});
  CHECK(traffic() == Traffic{{2, 0.75}, {3, 0.25}});
  CHECK(store.roll_back("sql").version == 2);
  store.set_traffic("sql", {{3, 5}});
  CHECK(traffic() == Traffic{{3, 1}});
  CHECK(store.roll_back("sql").version == 2);

  for (const Traffic& wrong : {Traffic{}, Traffic{{2, 0}}, Traffic{{2, -1}, {3, 2}}, Traffic{{9, 1}}})
    CHECK_THROWS_AS(store.set_traffic("sql", wrong), Error);
  CHECK(traffic() == Traffic{{2, 1}});
}

TEST_CASE_METHOD(Releases, "versions in a split are never pruned") {
  for (int i = 0; i < 3; ++i) release(Placing::stage);
  store.set_traffic("sql", {{1, 1}, {3, 1}});
  for (int i = 0; i < 20; ++i) release(Placing::stage);
  CHECK(kept() == std::vector<int64_t>{23, 22, 21, 20, 19, 18, 17, 16, 15, 14, 3, 1});
  store.collect();
  CHECK(store.read(store.version("sql", 1).content).view == "1");
}

TEST_CASE_METHOD(Releases, "a filtered list gives whole pages of what its patterns match") {
  for (const char* name : {"a1", "a2", "b", "b1", "c1", "c2", "c3"}) release(Placing::first, name);
  const NameFilter filter{{"c*", "b", "a*"}, [](const std::string& name) { return name != "a1"; }};
  const auto page = [&](const std::string& after) {
    std::string names;
    for (const StoredVersion& each : store.list(after, 3, filter)) names += each.name + " ";
    return names;
  };
  CHECK(page("") == "a2 b c1 ");
  CHECK(page("c1") == "c2 c3 ");
}

TEST_CASE_METHOD(Releases, "a report of usage counts once, and an hour counts if the range touches it") {
  Ledger ledger(store.catalogue());
  const std::vector<StoredUsage> rows = {{"acme", "sql", 3600, 1, 10, 4, 5},
                                         {"acme", "sql", 7200, 2, 20, 0, 7}};
  for (const int sequence : {1, 1, 2, 1}) ledger.add_usage(42, sequence, rows);
  const auto generated = [&](int64_t since, int64_t until) {
    const auto usage = ledger.usage({.since = since, .until = until});
    return usage.empty() ? 0 : usage.at(0).generated_tokens;
  };
  CHECK(generated(0, 0) == 24);
  CHECK(generated(7199, 7200) == 10);
  CHECK(generated(7200, 0) == 14);
  CHECK(generated(0, 3600) == 0);
  CHECK(ledger.usage({.by_hour = true}).size() == 2);
  CHECK(ledger.usage({.tenant = "other"}).empty());
}

}  // namespace
}  // namespace troupe
