#include "runtime/policy/fetch_queue.h"

#include <catch2/catch.hpp>
#include <deque>
#include <random>

namespace troupe {
namespace {

TEST_CASE("fetches begin while they fit beside the packs, and four at most") {
  FetchQueue queue(100);
  for (const char* content : {"a", "b", "c", "d", "e"}) queue.add(content, 20);
  CHECK(queue.begin_next(60) == "a");
  CHECK_FALSE(queue.needs_room(60));
  CHECK(queue.begin_next(60) == "b");
  CHECK_FALSE(queue.begin_next(41));
  CHECK(queue.needs_room(41));
  CHECK(queue.begin_next(40) == "c");
  CHECK(queue.begin_next(0) == "d");
  CHECK_FALSE(queue.begin_next(0));
  CHECK_FALSE(queue.needs_room(20));
  queue.end("b");
  CHECK(queue.begin_next(20) == "e");
}

TEST_CASE("a fetch larger than the budget runs alone") {
  FetchQueue queue(100);
  queue.add("before", 10);
  CHECK(queue.begin_next(50) == "before");
  queue.add("huge", 500);
  CHECK_FALSE(queue.begin_next(0));
  CHECK_FALSE(queue.needs_room(50));  // evicting would not help yet
  queue.end("before");
  CHECK(queue.needs_room(1));
  CHECK_FALSE(queue.begin_next(1));
  CHECK(queue.begin_next(0) == "huge");
  queue.add("after", 10);
  CHECK_FALSE(queue.begin_next(0));
  queue.end("huge");
  CHECK_FALSE(queue.begin_next(250));
  CHECK(queue.begin_next(0) == "after");
}

TEST_CASE("a small fetch overtakes a row of large ones") {
  FetchQueue queue(100);
  for (const char* content : {"a", "b", "c"}) queue.add(content, 100);
  CHECK(queue.begin_next(0) == "a");
  queue.add("small", 10);
  queue.end("a");
  CHECK(queue.begin_next(0) == "small");
  queue.end("small");
  CHECK(queue.begin_next(0) == "b");
}

TEST_CASE("endless small fetches delay a large one by no more than its own bytes") {
  FetchQueue queue(100);
  queue.add("large", 95);
  for (int i = 0; i < 20; ++i) queue.add(std::to_string(i), 10);
  for (int i = 0; i < 9; ++i) {
    CHECK(queue.begin_next(0) == std::to_string(i));
    if (i > 0) queue.end(std::to_string(i - 1));
  }
  CHECK_FALSE(queue.begin_next(0));  // though another small one would fit
  queue.end("8");
  CHECK(queue.begin_next(0) == "large");
}

TEST_CASE("a tenant's fetch does not wait for another's row") {
  FetchQueue queue(1000);
  for (int i = 0; i < 20; ++i) queue.add(std::to_string(i), 10, {"heavy"});
  CHECK(queue.begin_next(0) == "0");
  queue.add("other", 10, {"light"});
  CHECK(queue.begin_next(0) == "1");
  CHECK(queue.begin_next(0) == "other");
}

TEST_CASE("whatever comes, a node is within its budget or holds one fetch alone, and every fetch begins") {
  constexpr uint64_t kBudget = 1000;
  constexpr int kFetches = 2000;
  std::mt19937 random(1);
  FetchQueue queue(kBudget);
  std::map<std::string, uint64_t> sizes;
  std::deque<std::string> running;
  std::deque<uint64_t> packs;
  uint64_t pack_bytes = 0, fetch_bytes = 0;
  int ended = 0;
  for (int turn = 0; turn < 20 * kFetches && ended < kFetches; ++turn) {
    if (sizes.size() < kFetches && random() % 3 == 0) {
      const std::string content = std::to_string(turn);
      sizes[content] = 2 + random() % (random() % 8 == 0 ? 2 * kBudget : kBudget / 4);
      queue.add(content, sizes[content]);
    }
    for (; queue.needs_room(pack_bytes); packs.pop_front()) pack_bytes -= packs.at(0);
    if (const auto content = queue.begin_next(pack_bytes)) {
      running.push_back(*content);
      fetch_bytes += sizes.at(*content);
      REQUIRE(pack_bytes + fetch_bytes <= std::max(kBudget, sizes.at(*content)));
    }
    if (running.empty() || random() % 3 != 0) continue;
    queue.end(running.front());
    fetch_bytes -= sizes.at(running.front());
    pack_bytes += packs.emplace_back(sizes.at(running.front()) / 2);
    running.pop_front();
    ++ended;
  }
  CHECK(ended == kFetches);
}

}  // namespace
}  // namespace troupe
