#pragma once

// With several GPUs of a group in one process, one thread's call of CUDA can wait behind another's
// collective, and a fault of one GPU needs them all restarted. So such a node runs each device in a process
// of its own, which it starts, restarts and ends. The node's own process keeps the head and the front, and
// opens no GPU.

#include "cluster/host/records.h"
#include "cluster/host/restart_delay.h"
#include "cluster/host/state_dir.h"

namespace troupe {

bool needs_device_processes(const NodeSpec& spec);

// Only for the main thread: the processes end with the thread that started them.
class DeviceProcesses {
 public:
  DeviceProcesses(StateDir state, NodeSpec spec);
  // Kills them. They hold nothing durable, and the node has waited for their requests.
  ~DeviceProcesses();
  DeviceProcesses(const DeviceProcesses&) = delete;
  DeviceProcesses& operator=(const DeviceProcesses&) = delete;

  // Starts those that don't run. Until the node has served, one that has failed fails the node instead.
  void tend(bool has_served);

 private:
  struct Process {
    int pid = 0;
    RestartDelay restart;
  };

  void start(int slot);
  // How the process ended, if it just has.
  std::optional<std::string> reap(int slot);

  StateDir state_;
  NodeSpec spec_;
  std::vector<Process> processes_;
};

// The life of one of them, which ends only by a failure. `name` is its device_process_name.
int run_device(const StateDir& state, const std::string& name);

}  // namespace troupe
