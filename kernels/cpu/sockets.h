#pragma once

// Keeps a worker's threads and memory together on a machine whose memory is divided among sockets.

#include <sched.h>

#include <cstddef>
#include <filesystem>
#include <optional>
#include <span>
#include <vector>

namespace troupe::kernels::cpu {

// A NUMA node, and those of its logical cores that this process may use.
struct Socket {
  int id = 0;
  std::vector<int> cores;
};

// In the order of their ids, without those that have no such core. `root` is where /sys is mounted.
std::vector<Socket> usable_sockets(const std::filesystem::path& root = "/");

// Which socket each of a worker's threads belongs to. All of it is advice: a system that refuses it still
// gives the same answers.
class Seating {
 public:
  // On one socket there is nothing to do.
  Seating() = default;
  // The threads take consecutive cores from `first_core` on, counted socket by socket. Without `first_core`
  // the worker has the machine to itself, and spreads over all sockets to use their memory's bandwidth.
  Seating(std::vector<Socket> sockets, int threads, std::optional<int> first_core);
  // Leaves all to the system under a CPU quota, under a memory policy such as numactl's, or where memory
  // can't be placed.
  static Seating here(int threads, std::optional<int> first_core);

  // Keeps the calling thread to the cores of a thread's socket for as long as it lives.
  class Seated {
   public:
    Seated(const Seating& seating, int thread);
    ~Seated();
    Seated(const Seated&) = delete;
    Seated& operator=(const Seated&) = delete;

   private:
    std::optional<cpu_set_t> earlier_;
  };

  const Socket& socket_of(int thread) const { return sockets_[seats_[thread]]; }

  // For untouched memory from map_memory that the threads read in equal consecutive shares, as they do a
  // matrix.
  void divide(std::span<std::byte> memory) const;
  // Spreads untouched memory over the sockets, for data that any thread may read.
  void interleave(std::span<std::byte> memory) const;

 private:
  std::vector<Socket> sockets_;
  std::vector<size_t> seats_;  // for each thread, an index into sockets_
};

}  // namespace troupe::kernels::cpu
