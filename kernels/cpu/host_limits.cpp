#include "kernels/cpu/host_limits.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <string>
#include <thread>

namespace troupe::kernels::cpu {
namespace {

namespace fs = std::filesystem;

// Nothing for a missing file, or for "max" or -1, which both mean no limit.
std::optional<size_t> read_number(const fs::path& file, int numbers_before = 0) {
  std::ifstream in(file);
  int64_t number = -1;
  for (int i = 0; i <= numbers_before; ++i) in >> number;
  if (!in || number < 0) return std::nullopt;
  return number;
}

// From a file of lines such as "inactive_file 4096".
size_t read_field(const fs::path& file, const std::string& name) {
  std::ifstream in(file);
  size_t number = 0;
  for (std::string word; in >> word;) {
    if (word == name && in >> number) break;
  }
  return number;
}

// The folders of this process's group and its ancestors, whose limits all apply. A container may see only
// its own group, at the top, so some of them need not exist.
std::vector<fs::path> control_groups(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream in(root / "proc/self/cgroup");
  for (std::string id, controllers, group;
       std::getline(in, id, ':') && std::getline(in, controllers, ':') && std::getline(in, group);) {
    const bool unified = controllers.empty();
    if (!unified && ("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    fs::path folder = root / "sys/fs/cgroup" / (unified ? "" : controller);
    folders.push_back(folder);
    for (const fs::path& name : fs::path(group).relative_path()) folders.push_back(folder /= name);
  }
  return folders;
}

}  // namespace

int usable_cores(const fs::path& root) {
  cpu_set_t allowed;
  size_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed)
                                                                     : std::thread::hardware_concurrency();
  const auto limit = [&](std::optional<size_t> quota, std::optional<size_t> period) {
    if (quota && period && *period > 0) cores = std::min(cores, (*quota + *period - 1) / *period);
  };
  for (const fs::path& group : control_groups(root, "cpu")) {
    limit(read_number(group / "cpu.max"), read_number(group / "cpu.max", 1));
    limit(read_number(group / "cpu.cfs_quota_us"), read_number(group / "cpu.cfs_period_us"));
  }
  return std::max<int>(cores, 1);
}

MemoryInfo usable_memory(const fs::path& root) {
  MemoryInfo memory{read_field(root / "proc/meminfo", "MemTotal:") * 1024,
                    read_field(root / "proc/meminfo", "MemAvailable:") * 1024};
  for (const fs::path& group : control_groups(root, "memory")) {
    const auto limit = [&](const char* limit_file, const char* usage_file, const std::string& prefix) {
      const std::optional<size_t> most = read_number(group / limit_file);
      if (!most) return;
      // Cached files, such as the checkpoint just read, count as used but make way.
      const size_t cached = read_field(group / "memory.stat", prefix + "inactive_file") +
                            read_field(group / "memory.stat", prefix + "active_file");
      const size_t usage = read_number(group / usage_file).value_or(0);
      const size_t used = usage - std::min(usage, cached);
      memory.total_bytes = std::min(memory.total_bytes, *most);
      memory.free_bytes = std::min(memory.free_bytes, *most - std::min(*most, used));
    };
    limit("memory.max", "memory.current", "");
    limit("memory.limit_in_bytes", "memory.usage_in_bytes", "total_");
  }
  return memory;
}

}  // namespace troupe::kernels::cpu
