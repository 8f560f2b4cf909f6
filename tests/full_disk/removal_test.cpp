// A program of its own, since it leaves the machine's mounts, and is skipped where it can't.
#include <sched.h>
#include <sys/mount.h>

#include <catch2/catch.hpp>
#include <fstream>

#include "runtime/common/error.h"
#include "runtime/store/store.h"
#include "tests/support/files.h"

namespace troupe {
namespace {

TEST_CASE("an adapter can be removed from a full disk, which frees its room") {
  const test::TempFolder disk;
  if (unshare(CLONE_NEWNS) != 0 || mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0 ||
      mount("none", disk.path().c_str(), "tmpfs", 0, "size=32m") != 0) {
    std::puts("skipped: this user can't mount a small disk");
    std::exit(77);
  }
  Store store(disk.path() / "store");
  const auto add = [&](char name, size_t bytes) { store.add({{name}, store.put(std::string(bytes, name))}); };
  add('a', 8 << 20);
  add('b', 8 << 20);
  for (const char* filler : {"first", "second"}) {
    for (std::ofstream file(disk.path() / filler); file;) file << std::string(4096, 'x') << std::flush;
    CHECK_THROWS_AS(add('c', 4 << 20), Error);
    store.remove(store.list("", 1).at(0).name);
    CHECK(store.collect().size() >= 1);
  }
  add('c', 4 << 20);
  CHECK(store.totals().names == 1);
  umount2(disk.path().c_str(), MNT_DETACH);
}

}  // namespace
}  // namespace troupe
