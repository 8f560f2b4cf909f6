#include "runtime/store/store.h"

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <catch2/catch.hpp>
#include <csignal>
#include <fstream>
#include <random>
#include <thread>

#include "runtime/common/error.h"
#include "runtime/common/sha256.h"
#include "runtime/store/layout.h"
#include "tests/support/files.h"

namespace troupe {
namespace {

namespace fs = std::filesystem;
using Catch::Contains;

StoredVersion add_bytes(Store& store, const std::string& name, const std::string& bytes) {
  return store.add({name, store.put(bytes), "test", Placing::replace});
}

std::string bytes_named(const Store& store, const std::string& name) {
  return std::string(store.read(store.find(name).value().content).view);
}

size_t files_in(const fs::path& folder) {
  return std::ranges::count_if(fs::recursive_directory_iterator(folder),
                               [](const auto& entry) { return entry.is_regular_file(); });
}

template <class Call>
std::optional<ErrorKind> kind_thrown(Call call) {
  try {
    call();
  } catch (const Error& error) {
    return error.kind();
  }
  return std::nullopt;
}

std::string numbered_bytes(int number) { return std::to_string(number) + std::string(20'000, 'x'); }

TEST_CASE("a name moves through its versions") {
  const test::TempFolder folder;
  Store store(folder.path());
  CHECK(add_bytes(store, "sql", "one").version == 1);
  CHECK(kind_thrown([&] { store.add({"sql", store.put("two"), "test"}); }) == ErrorKind::conflict);
  CHECK(add_bytes(store, "sql", "two").version == 2);
  CHECK(add_bytes(store, "sql", "two").version == 2);
  CHECK(store.find("sql")->content == sha256_hex("two"));
  CHECK_FALSE(store.is_current(sha256_hex("one")));

  CHECK(store.roll_back("sql").version == 1);
  CHECK(bytes_named(store, "sql") == "one");
  CHECK(store.is_current(sha256_hex("one")));
  CHECK_THROWS_WITH(store.roll_back("sql"), Contains("no earlier version"));
  CHECK_THROWS_WITH(store.roll_back("sql", 7), Contains("no version 7"));
  CHECK(add_bytes(store, "sql", "three").version == 3);
  CHECK(store.roll_back("sql", 2).content == sha256_hex("two"));

  const auto versions = store.versions("sql");
  REQUIRE(versions.size() == 3);
  CHECK((!versions[0].current && versions[1].current && !versions[2].current));

  CHECK(store.remove("sql").size() == 3);
  CHECK_FALSE(store.find("sql"));
  CHECK(kind_thrown([&] { store.remove("sql"); }) == ErrorKind::not_found);
}

TEST_CASE("names are any text without control characters, and list in pages") {
  const test::TempFolder folder;
  Store store(folder.path());
  const std::vector<std::string> names = {"'; DROP TABLE names; --", "../up", "A", "a", "acme/sql", "é"};
  for (const std::string& name : names) add_bytes(store, name, "same");
  for (const std::string& bad :
       {std::string(), std::string("a\nb"), std::string("\xff"), std::string(513, 'a')}) {
    CHECK(kind_thrown([&] { add_bytes(store, bad, "same"); }) == ErrorKind::invalid);
  }

  std::vector<std::string> listed;
  for (auto page = store.list("", 4); !page.empty(); page = store.list(listed.back(), 4)) {
    CHECK(page.size() <= 4);
    for (const StoredVersion& version : page) listed.push_back(version.name);
  }
  CHECK(listed == names);
  CHECK(store.totals().names == names.size());
  CHECK(store.totals().bytes == 4);
}

TEST_CASE("collection takes what no kept version and no lease uses") {
  const test::TempFolder folder;
  Store store(folder.path());
  ContentLease nameless = store.put("a blend");
  for (int i = 0; i <= kKeptVersions; ++i) add_bytes(store, "sql", numbered_bytes(i));
  add_bytes(store, "twin", numbered_bytes(1));
  CHECK(store.collect() == std::vector{sha256_hex(numbered_bytes(0))});

  ContentLease in_use = store.lease(store.find("sql")->content);
  store.remove("sql");
  CHECK(store.collect().size() == kKeptVersions - 2);
  CHECK(store.read(in_use->content).view.size() == in_use->bytes);

  in_use.reset();
  nameless.reset();
  CHECK(store.collect().size() == 2);
  CHECK(kind_thrown([&] { store.lease(sha256_hex("a blend")); }) == ErrorKind::not_found);
  CHECK(kind_thrown([&] { store.read("../catalogue.sqlite"); }) == ErrorKind::not_found);
  CHECK(files_in(folder.path() / "content") == 1);
  CHECK(bytes_named(store, "twin") == numbered_bytes(1));
}

TEST_CASE("a corrupt file is detected, and repaired by adding it again") {
  const test::TempFolder folder;
  Store store(folder.path() / "store");
  const std::string content = add_bytes(store, "sql", "weights").content;
  std::ofstream(StoreLayout(folder.path() / "store").file_of(content)) << "weighty";
  CHECK_THROWS_WITH(store.read(content), Contains("corrupt"));
  CHECK_THROWS_WITH(back_up_store(folder.path() / "store", folder.path() / "copy"), Contains("corrupt"));
  CHECK_FALSE(fs::exists(StoreLayout(folder.path() / "copy").catalogue()));
  add_bytes(store, "sql", "weights");
  CHECK(store.read(content).view == "weights");
}

TEST_CASE("a store refuses a second owner, a newer format and a damaged catalogue") {
  const test::TempFolder folder;
  {
    const Store first(folder.path());
    CHECK_THROWS_WITH(Store(folder.path()), Contains("in use"));
  }
  Database(StoreLayout(folder.path()).catalogue()).run("PRAGMA user_version = 3");
  CHECK_THROWS_WITH(Store(folder.path()), Contains("has format 3"));
  folder.write("catalogue.sqlite", std::string(4096, 'x'));
  CHECK_THROWS_WITH(Store(folder.path()), Contains("not a database"));
}

TEST_CASE("what was acknowledged survives kill -9 at any moment") {
  const test::TempFolder folder;
  std::mt19937 random(1);
  int acknowledged = 0;
  for (int round = 0; round < 40; ++round) {
    int channel[2];
    REQUIRE(pipe(channel) == 0);
    const int child = fork();
    if (child == 0) {
      Store store(folder.path());
      for (int number = acknowledged + 1;; ++number) {
        add_bytes(store, "sql", numbered_bytes(number));
        if (write(channel[1], &number, sizeof number) < 0) _exit(1);
        store.collect();
      }
    }
    close(channel[1]);
    // Every other round may strike while the store opens.
    if (round % 2) REQUIRE(read(channel[0], &acknowledged, sizeof acknowledged) > 0);
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 8000));
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
    while (read(channel[0], &acknowledged, sizeof acknowledged) > 0) continue;
    close(channel[0]);

    Store store(folder.path());
    if (acknowledged == 0) continue;
    const int found = std::stoi(bytes_named(store, "sql"));
    CHECK((found == acknowledged || found == acknowledged + 1));
    acknowledged = found;
    store.collect();
    const auto versions = store.versions("sql");
    for (const StoredVersion& version : versions) CHECK_NOTHROW(store.read(version.content));
    CHECK(files_in(folder.path() / "content") == versions.size());
    CHECK(files_in(folder.path() / "incoming") == 0);
  }
  CHECK(acknowledged >= 20);
}

// A limit on the size of files fails writes as a full disk does, and needs no privileges.
TEST_CASE("a write that fails changes nothing, and the store goes on") {
  const test::TempFolder folder;
  Store store(folder.path());
  add_bytes(store, "sql", "old");
  const ContentLease small = store.put("new");

  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const auto failure_under = [&](rlim_t bytes, auto call) {
    const rlimit tight{bytes, usual.rlim_max};
    std::signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &tight);
    const auto kind = kind_thrown(call);
    setrlimit(RLIMIT_FSIZE, &usual);
    return kind;
  };
  CHECK(failure_under(1 << 20, [&] { add_bytes(store, "sql", std::string(2 << 20, 'x')); }) ==
        ErrorKind::unavailable);
  CHECK(failure_under(1, [&] {
          store.add({"sql", small, "test", Placing::replace});
        }) == ErrorKind::unavailable);
  CHECK(bytes_named(store, "sql") == "old");
  CHECK(files_in(folder.path() / "incoming") == 0);

  CHECK(store.add({"sql", small, "test", Placing::replace}).version == 2);
  store.collect();
  CHECK(store.totals().bytes == 6);
}

TEST_CASE("a backup taken during changes is a whole store") {
  const test::TempFolder folder;
  Store store(folder.path() / "store");
  add_bytes(store, "steady", "steady");
  add_bytes(store, "busy", numbered_bytes(0));
  const std::jthread writer([&](const std::stop_token& stop) {
    for (int number = 1; !stop.stop_requested(); ++number) {
      add_bytes(store, "busy", numbered_bytes(number));
      store.collect();
    }
  });
  for (const char* name : {"first", "second", "third"}) {
    CHECK(back_up_store(folder.path() / "store", folder.path() / name).names == 2);
    const Store copy(folder.path() / name);
    CHECK(bytes_named(copy, "steady") == "steady");
    for (const StoredVersion& version : copy.versions("busy")) {
      CHECK(copy.read(version.content).view == numbered_bytes(version.version - 1));
    }
  }
  CHECK_THROWS_WITH(back_up_store(folder.path() / "store", folder.path() / "first"), Contains("not empty"));
}

}  // namespace
}  // namespace troupe
