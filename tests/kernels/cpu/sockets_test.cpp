#include "kernels/cpu/sockets.h"

#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <catch2/catch.hpp>
#include <thread>

#include "kernels/cpu/mapping.h"
#include "kernels/cpu/thread_pool.h"
#include "tests/support/files.h"

namespace troupe::kernels::cpu {
namespace {

std::vector<int> cores_of_this_thread() {
  cpu_set_t allowed;
  sched_getaffinity(0, sizeof allowed, &allowed);
  std::vector<int> cores;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &allowed)) cores.push_back(core);
  }
  return cores;
}

std::vector<int> sockets_of(const Seating& seating, int threads) {
  std::vector<int> ids(threads);
  for (int thread = 0; thread < threads; ++thread) ids[thread] = seating.socket_of(thread).id;
  return ids;
}

// -1 if the system doesn't say.
int memory_policy_at(const std::byte* address) {
  int policy = -1;
  syscall(SYS_get_mempolicy, &policy, nullptr, 0, address, MPOL_F_ADDR);
  return policy;
}

}  // namespace

TEST_CASE("Sockets are those with a core that the process may use") {
  const test::TempFolder root;
  CHECK(usable_sockets(root.path()).empty());

  const int own = cores_of_this_thread().front();
  root.write("sys/devices/system/node/online", "0-10\n");
  root.write("sys/devices/system/node/node10/cpu" + std::to_string(own) + "/online", "1\n");
  root.write("sys/devices/system/node/node10/cpulist", "0-3\n");
  root.write("sys/devices/system/node/node2/cpu9999/online", "1\n");
  root.write("sys/devices/system/node/node3/meminfo", "");
  const std::vector<Socket> sockets = usable_sockets(root.path());
  REQUIRE(sockets.size() == 1);
  CHECK(sockets[0].id == 10);
  CHECK(sockets[0].cores == std::vector{own});
}

TEST_CASE("A worker's threads fill one socket before the next") {
  const std::vector<Socket> two = {{0, {2000, 2002, 2004}}, {2, {2001, 2003, 2005}}};
  CHECK(sockets_of({two, 3, 0}, 3) == std::vector{0, 0, 0});
  CHECK(sockets_of({two, 3, 3}, 3) == std::vector{2, 2, 2});
  CHECK(sockets_of({two, 2, 2}, 2) == std::vector{0, 2});
  CHECK(sockets_of({two, 7, 3}, 7) == std::vector{0, 0, 0, 2, 2, 2, 2});
}

TEST_CASE("A machine's only worker spreads over its sockets") {
  const std::vector<Socket> two = {{0, {0, 1, 4, 5}}, {1, {2, 3, 6, 7}}};
  CHECK(sockets_of({two, 4, std::nullopt}, 4) == std::vector{0, 0, 1, 1});
  CHECK(sockets_of({two, 3, std::nullopt}, 3) == std::vector{0, 0, 1});
}

TEST_CASE("Each thread of a pool keeps to its socket's cores") {
  const std::vector<int> cores = cores_of_this_thread();
  std::vector<int> seen[2];
  {
    ThreadPool pool(2, {{{0, {cores.front()}}, {1, {cores.back()}}}, 2, 0});
    const Seating::Seated seated = pool.seat_caller();
    const std::thread::id caller = std::this_thread::get_id();
    std::atomic<int> arrived = 0;
    pool.run(2, size_t{1} << 40, [&](size_t) {
      seen[std::this_thread::get_id() == caller ? 0 : 1] = cores_of_this_thread();
      ++arrived;
      while (arrived < 2) std::this_thread::yield();
    });
  }
  CHECK(cores_of_this_thread() == cores);
  CHECK(seen[0] == std::vector{cores.front()});
  CHECK(seen[1] == std::vector{cores.back()});
}

TEST_CASE("A matrix's memory is divided as its strips are among the threads", "[.placement]") {
  const std::vector<Socket> real = usable_sockets();
  if (real.empty() || memory_policy_at(map_memory(1).get()) != MPOL_DEFAULT) {
    WARN("skipped: this system doesn't let a process place its memory");
    return;
  }
  // The system refuses the socket that doesn't exist, which shows where the other's part ends.
  const Seating seating({{real[0].id, {0}}, {1000, {1, 2, 3}}}, 4, 0);
  const auto matrix = Arena(seating).allocate(8 * kHugePage);
  CHECK(memory_policy_at(matrix.get()) == MPOL_PREFERRED);
  CHECK(memory_policy_at(matrix.get() + 2 * kHugePage - 1) == MPOL_PREFERRED);
  CHECK(memory_policy_at(matrix.get() + 2 * kHugePage) == MPOL_DEFAULT);
  CHECK(memory_policy_at(map_memory(kHugePage, seating).get()) == MPOL_INTERLEAVE);
}

}  // namespace troupe::kernels::cpu
