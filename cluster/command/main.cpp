#include <fmt/core.h>
#include <openssl/crypto.h>

#include "cluster/command/commands.h"
#include "cluster/doctor/trials.h"
#include "cluster/host/logs.h"
#include "cluster/host/operations.h"
#include "cluster/host/process.h"
#include "cluster/host/supervisor.h"
#include "cluster/launch/device_plans.h"
#include "cluster/node/device_processes.h"
#include "cluster/node/node_process.h"
#include "runtime/guide/server.h"

namespace troupe {
namespace {

struct InternalArguments {
  std::string role;
  std::string subject;  // a state folder, a model's folder, a node's name, or a kind of trial
  std::string name;
};

// The processes that `up` and `doctor` start are this program too.
void run_internal(const InternalArguments& arguments) {
  if (arguments.role == "grammars") serve_grammars();
  const StateDir state(arguments.subject);
  if (arguments.role == "supervise") return supervise(state);
  if (arguments.role == "host") return answer_host_request(state);
  if (arguments.role == "node") std::exit(run_node(state, arguments.name));
  if (arguments.role == "device") std::exit(run_device(state, arguments.name));
  if (arguments.role == "gpu") return print_gpu_memory(arguments.subject, arguments.name);
  if (arguments.role == "trial") std::exit(doctor::perform_trial(arguments.subject, arguments.name));
  throw UsageError("unknown role " + arguments.role);
}

void add_internal_command(const Command& program) {
  const Command command = program.subcommand("internal", "");
  auto& arguments = command.runs(run_internal);
  command.option("role", "", arguments.role).required();
  command.option("subject", "", arguments.subject).required();
  command.option("name", "", arguments.name);
}

}  // namespace
}  // namespace troupe

int main(int count, char** words) {
  // CAF detaches the thread that makes its connections, which may end while OpenSSL cleans up at the exit.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  using namespace troupe;
  this_program();  // before an upgrade can replace the file
  start_logging("cluster", {});
  const Command program("cluster", "Serves many LoRA adapters over one base model.",
                        fmt::format("Troupe {}", kVersion));
  add_serve_command(program);
  add_cluster_commands(program);
  add_plan_command(program);
  add_status_command(program);
  add_generate_command(program);
  add_batch_command(program);
  add_adapter_commands(program);
  add_tenant_commands(program);
  add_usage_commands(program);
  add_cache_commands(program);
  add_bench_command(program);
  add_doctor_command(program);
  add_internal_command(program);
  return program.execute({words + 1, words + count});
}
