#include "kernels/cpu/sockets.h"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <string>

#include "kernels/cpu/host_limits.h"
#include "kernels/cpu/mapping.h"

namespace troupe::kernels::cpu {
namespace {

// The numbers of a folder's entries such as node0 or cpu17, in order.
std::vector<int> numbered_entries(const std::filesystem::path& folder, const std::string& prefix) {
  std::vector<int> numbers;
  std::error_code missing;
  for (const auto& entry : std::filesystem::directory_iterator(folder, missing)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(prefix) && std::isdigit(name[prefix.size()]))
      numbers.push_back(std::stoi(name.substr(prefix.size())));
  }
  std::ranges::sort(numbers);
  return numbers;
}

// Both ends are rounded up to huge pages, so that none is split.
void set_memory_policy(std::span<std::byte> memory, int policy, const std::vector<int>& sockets) {
  constexpr size_t kMostSockets = 1024;  // Linux's own limit
  std::array<uint64_t, kMostSockets / 64> mask{};
  for (const int id : sockets) mask.at(id / 64) |= uint64_t{1} << id % 64;
  const auto first = reinterpret_cast<uintptr_t>(memory.data());
  const uintptr_t begin = round_up(first, kHugePage);
  syscall(SYS_mbind, begin, round_up(first + memory.size(), kHugePage) - begin, policy, mask.data(),
          kMostSockets + 1, 0);
}

}  // namespace

std::vector<Socket> usable_sockets(const std::filesystem::path& root) {
  cpu_set_t allowed;
  if (sched_getaffinity(getpid(), sizeof allowed, &allowed) != 0) return {};
  const std::filesystem::path folder = root / "sys/devices/system/node";
  std::vector<Socket> sockets;
  for (const int id : numbered_entries(folder, "node")) {
    std::vector<int> cores = numbered_entries(folder / ("node" + std::to_string(id)), "cpu");
    std::erase_if(cores, [&](int core) { return !CPU_ISSET(core, &allowed); });
    if (!cores.empty()) sockets.push_back({id, std::move(cores)});
  }
  return sockets;
}

Seating::Seating(std::vector<Socket> sockets, int threads, std::optional<int> first_core)
    : sockets_(std::move(sockets)) {
  std::vector<size_t> socket_of_core;
  for (size_t index = 0; index < sockets_.size(); ++index) {
    socket_of_core.insert(socket_of_core.end(), sockets_[index].cores.size(), index);
  }
  const size_t cores = socket_of_core.size();
  for (int thread = 0; thread < threads; ++thread) {
    seats_.push_back(socket_of_core[first_core ? (*first_core + thread) % cores : thread * cores / threads]);
  }
  std::ranges::sort(seats_);
}

Seating Seating::here(int threads, std::optional<int> first_core) {
  std::vector<Socket> sockets = usable_sockets();
  int cores = 0;
  for (const Socket& socket : sockets) cores += static_cast<int>(socket.cores.size());
  int policy = -1;
  syscall(SYS_get_mempolicy, &policy, nullptr, 0, nullptr, 0);
  // A small worker can't spread evenly, and those of several clusters would all choose the same sockets.
  const bool small = !first_core && threads < std::ssize(sockets);
  if (sockets.size() < 2 || small || policy != MPOL_DEFAULT || usable_cores() < cores) return {};
  return {std::move(sockets), threads, first_core};
}

Seating::Seated::Seated(const Seating& seating, int thread) {
  cpu_set_t cores;
  if (seating.seats_.empty() || sched_getaffinity(0, sizeof cores, &cores) != 0) return;
  earlier_ = cores;
  CPU_ZERO(&cores);
  for (const int core : seating.socket_of(thread).cores) CPU_SET(core, &cores);
  sched_setaffinity(0, sizeof cores, &cores);
}

Seating::Seated::~Seated() {
  if (earlier_) sched_setaffinity(0, sizeof *earlier_, &*earlier_);
}

void Seating::divide(std::span<std::byte> memory) const {
  const auto offset_of = [&](auto seat) { return memory.size() * (seat - seats_.begin()) / seats_.size(); };
  for (auto first = seats_.begin(), end = first; first != seats_.end(); first = end) {
    end = std::upper_bound(first, seats_.end(), *first);
    // Preferred, not bound: a full socket must not stop the worker.
    set_memory_policy(memory.subspan(offset_of(first), offset_of(end) - offset_of(first)), MPOL_PREFERRED,
                      {sockets_[*first].id});
  }
}

void Seating::interleave(std::span<std::byte> memory) const {
  if (seats_.empty()) return;
  std::vector<int> ids(seats_.size());
  for (size_t thread = 0; thread < ids.size(); ++thread) ids[thread] = socket_of(thread).id;
  set_memory_policy(memory, MPOL_INTERLEAVE, ids);
}

}  // namespace troupe::kernels::cpu
