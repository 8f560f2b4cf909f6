// Faults of NCCL's that only the emulator can cause at will. ../group_test.cpp has those of shards.

#include <nccl.h>

#include <catch2/catch.hpp>
#include <thread>

#include "kernels/cuda/group.h"
#include "kernels/cuda/handles.h"

namespace troupe::kernels::cuda {
namespace {

// Shards that always say they are ready, until they are lost.
struct AgreeablePeers : Peers {
  void all_reduce(std::span<float>) override {
    if (--rounds_left < 0) throw std::runtime_error("shard 1 is gone");
  }
  void broadcast(std::span<std::byte>) override {}

  int rounds_left = 1 << 30;
};

}  // namespace

TEST_CASE("A leader gives up on a follower that never joins") {
  const auto peers = std::make_shared<AgreeablePeers>();
  {
    Group group;
    SECTION("at its deadline") {
      CHECK_THROWS_WITH(group.connect(peers, {0, 2}, 0, std::chrono::milliseconds(100)),
                        Catch::Contains("failed to connect the shards within 100 ms"));
    }
    SECTION("as soon as the follower is lost") {
      peers->rounds_left = 2;
      CHECK_THROWS_WITH(group.connect(peers, {0, 2}, 0), "shard 1 is gone");
    }
    SECTION("when another thread aborts") {
      const std::jthread aborter([&] {
        while (emulator::live_communicators() == 0) std::this_thread::yield();
        group.abort();
      });
      CHECK_THROWS_WITH(group.connect(peers, {0, 2}, 0), Catch::Contains("group has broken"));
    }
  }
  CHECK(emulator::live_communicators() == 0);
}

TEST_CASE("A network's error frees a thread that is stuck in CUDA behind a sum") {
  const Stream stream = make_stream();
  float value = 1;
  Group group;
  group.connect(std::make_shared<AgreeablePeers>(), {}, 0);
  group.all_reduce(&value, 1, CUDA_R_32F, stream.get());
  emulator::fail_network();
  synchronize(stream.get());
  CHECK_THROWS_WITH(group.require_intact(), Catch::Contains("summing over the group: remote error"));
}

// The emulator ends the program if the abort meets a call, or comes before one.
TEST_CASE("An abort may come at any moment of a sum") {
  for (int delay = 0; delay < 40; ++delay) {
    float value = 1;
    const Stream stream = make_stream();
    Group group;
    group.connect(std::make_shared<AgreeablePeers>(), {}, 0);
    const std::jthread aborter([&] {
      std::this_thread::sleep_for(std::chrono::microseconds(10 * delay));
      group.abort();
    });
    const auto sum_for_ever = [&] {
      while (true) {
        group.all_reduce(&value, 1, CUDA_R_32F, stream.get());
        synchronize(stream.get());
      }
    };
    CHECK_THROWS_WITH(sum_for_ever(), Catch::Contains("group has broken"));
  }
  CHECK(emulator::live_communicators() == 0);
}

TEST_CASE("A setting that would make NCCL block is refused") {
  setenv("NCCL_COMM_BLOCKING", "1", 1);
  CHECK_THROWS_WITH(Group().connect(std::make_shared<AgreeablePeers>(), {}, 0),
                    Catch::Contains("unset NCCL_COMM_BLOCKING"));
  unsetenv("NCCL_COMM_BLOCKING");
}

}  // namespace troupe::kernels::cuda
