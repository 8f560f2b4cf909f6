#include "cluster/doctor/doctor.h"

#include "cluster/command/commands.h"
#include "runtime/common/error.h"
#include "runtime/common/json.h"

namespace troupe {
namespace {

struct DoctorArguments {
  std::string file;
  bool json = false;
};

void run_doctor(const DoctorArguments& arguments) {
  std::optional<ClusterConfig> config;
  if (!arguments.file.empty()) config = read_config(arguments.file);

  Json findings = Json::array();
  int failures = 0;
  const doctor::Report report = [&](const doctor::Finding& finding) {
    constexpr const char* kVerdicts[] = {"ok", "skipped", "warning", "failed"};
    const char* verdict = kVerdicts[static_cast<int>(finding.verdict)];
    failures += finding.verdict == doctor::Verdict::failed;
    findings.push_back(
        {{"verdict", verdict}, {"check", finding.check}, {"text", finding.text}, {"advice", finding.advice}});
    if (arguments.json) return;
    fmt::print("{:9}{:9}{}\n", verdict, finding.check, finding.text);
    if (!finding.advice.empty()) fmt::print("{:18}{}\n", "", finding.advice);
    std::fflush(stdout);
  };
  doctor::check_devices(config, report);
  doctor::check_connections(config, report);
  if (config) doctor::check_etcd(*config, report);

  if (arguments.json) print_json({{"findings", findings}});
  if (failures) fail(ErrorKind::unavailable, "{} of {} checks failed", failures, findings.size());
}

}  // namespace

void add_doctor_command(const Command& program) {
  const Command command =
      program.subcommand("doctor", "Check the driver, the kernels, NCCL, UCX, ssh, ports and etcd");
  auto& arguments = command.runs(run_doctor);
  command.option("nodes.yaml", "Check this cluster's devices, machines and ports", arguments.file);
  command.flag("--json", "As JSON", arguments.json);
}

}  // namespace troupe
