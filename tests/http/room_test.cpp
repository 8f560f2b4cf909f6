#include "cluster/http/transport/room.h"

#include <catch2/catch.hpp>
#include <deque>

namespace troupe::http {

TEST_CASE("a full room still grants small claims") {
  const auto room = std::make_shared<Room>(1 << 20, kSmallBytes);
  Room::Claim claim(room);
  {
    Room::Claim greedy(room);
    CHECK(greedy.resize(1 << 20));
    CHECK(claim.resize(kSmallBytes));
    CHECK_FALSE(claim.resize(kSmallBytes + 1));
    CHECK(greedy.resize((1 << 20) - 1));
  }
  CHECK(claim.resize(1 << 20));
}

TEST_CASE("a tenant may fill a room, and gives way until each holds its weight's part") {
  const auto room = std::make_shared<Room>(40);
  std::deque<Room::Claim> claims;
  std::map<std::string, int> held;
  const auto take_all = [&](const Share& share) {
    for (int i = 0; i < 100; ++i) {
      Room::Claim& claim = claims.emplace_back(room);
      claim.assign(share, [&held, tenant = share.tenant] { --held[tenant]; });
      if (claim.resize(1)) ++held[share.tenant];
    }
  };
  take_all({"light", 1});
  CHECK(held["light"] == 40);
  take_all({"heavy", 3});
  take_all({"light", 1});
  CHECK(held == std::map<std::string, int>{{"heavy", 30}, {"light", 10}});
  claims.clear();
  CHECK(room->used() == 0);
}

}  // namespace troupe::http
