#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <set>

#include "cluster/doctor/doctor.h"
#include "cluster/doctor/trials.h"
#include "cluster/host/planning.h"

namespace troupe::doctor {
namespace {

// Advice for a failure whose message has these words. The first that matches counts.
constexpr std::pair<std::string_view, std::string_view> kGpuAdvice[] = {
    {"built without CUDA", "Install the CUDA toolkit, 12.4 or later, delete build/ and run scripts/build."},
    {"libcublas", "Install cuBLAS of the version named, or add its folder to LD_LIBRARY_PATH."},
    {"no NVIDIA driver", "Install NVIDIA's driver. A container must be given the GPUs, as by `--gpus all`."},
    {"driver version", "Update NVIDIA's driver, or build Troupe with an older CUDA toolkit."},
    {"shows no GPU", "Check CUDA_VISIBLE_DEVICES, and that `nvidia-smi` lists the GPUs for this user."},
    {"this machine has", "Correct `devices` in the file, or CUDA_VISIBLE_DEVICES."},
    {"too old", "Use an A100, an RTX 30 or a later GPU, or set `devices: [cpu]`."},
    {"no kernel image", "Build with this GPU's architecture in CMAKE_CUDA_ARCHITECTURES."},
    {"out of memory", "Stop what fills the GPU, such as a running cluster, and try again."},
    {"doesn't fit", "Stop what fills the GPU, such as a running cluster, and try again."},
    {"built where NCCL", "Install NCCL with its headers, delete build/ and run scripts/build."},
    {"needs NCCL", "Install NCCL 2, or add the folder of libnccl.so.2 to LD_LIBRARY_PATH."},
    {"NCCL failed",
     "Run again with NCCL_DEBUG=INFO NCCL_DEBUG_FILE=nccl.log. A container may need a larger /dev/shm."},
    {"wrong answers",
     "Don't serve on this GPU. Report it, and say whether TROUPE_CUDA_GRAPHS=0 or TROUPE_CUDA_OVERLAP=0 "
     "helps."},
    {"",
     "Check that `nvidia-smi` works, and look in `dmesg` for the driver's errors. If all is well, report "
     "it."}};

std::string gpu_advice(const std::string& cause) {
  const auto matches = [&](const auto& known) { return cause.find(known.first) != std::string::npos; };
  return std::string(std::ranges::find_if(kGpuAdvice, matches)->second);
}

std::string first_line_of(const std::filesystem::path& file) {
  std::string line;
  std::getline(std::ifstream(file), line);
  return line;
}

// Looks at the PCI bus, so that a card with no driver is found too.
bool has_nvidia_card() {
  std::error_code none;
  for (const auto& device : std::filesystem::directory_iterator("/sys/bus/pci/devices", none)) {
    const bool displays_or_computes = first_line_of(device.path() / "class").starts_with("0x03");
    if (displays_or_computes && first_line_of(device.path() / "vendor") == "0x10de") return true;
  }
  return false;
}

// What this machine's nodes are to use.
struct Needs {
  std::set<std::string> named_gpus;
  bool any_gpus = true;
  bool groups = false;
};

Needs needs_of(const ClusterConfig& config) {
  Needs needs{.any_gpus = false, .groups = config.shared.tensor_parallel > 1};
  for (const NodeConfig& node : config.nodes) {
    if (!runs_here(node)) continue;
    needs.any_gpus |= node.has_auto_devices();
    for (const std::string& device : node.devices) {
      if (device.starts_with("cuda:")) needs.named_gpus.insert(device);
    }
  }
  return needs;
}

// Returns the GPUs to try.
std::vector<std::string> check_driver(const Needs& needs, const Report& report) {
  if (!needs.any_gpus && needs.named_gpus.empty()) {
    report({Verdict::skipped, "driver", "the file uses no GPU of this machine"});
    return {};
  }
  const auto [counted, text] = run_trial("gpus");
  const int count = counted ? std::stoi(text) : 0;
  if (count == 0) {
    const std::string cause = counted ? "the driver shows no GPU" : text;
    if (needs.named_gpus.empty() && !has_nvidia_card()) {
      report({Verdict::skipped, "driver", "found no GPU, so the CPU serves (" + cause + ")"});
    } else {
      report({Verdict::failed, "driver", cause, gpu_advice(cause)});
    }
    return {};
  }
  const std::string version = first_line_of("/sys/module/nvidia/version");
  report(
      {Verdict::ok, "driver",
       fmt::format("{} GPU{}{}", count, count > 1 ? "s" : "", version.empty() ? "" : ", driver " + version)});
  std::set<std::string> gpus = needs.named_gpus;
  for (int gpu = 0; needs.any_gpus && gpu < count; ++gpu) gpus.insert(fmt::format("cuda:{}", gpu));
  return {gpus.begin(), gpus.end()};
}

void check_cpu(const Report& report) {
  const auto check = [&](const std::string& kind, const std::string& devices, const std::string& advice) {
    const auto [passed, text] = run_trial(kind, devices);
    report({passed ? Verdict::ok : Verdict::failed, kind, devices + ": " + text, passed ? "" : advice});
  };
  check("kernels", "cpu", "Check that TMPDIR can be written and that memory is free. If so, report it.");
  check("shards", "cpu,cpu", "Shards talk over UCX, so mend that first. If UCX is well, report it.");
}

// Returns whether it works.
bool check_gpu(const std::string& gpu, const Report& report) {
  const auto [passed, text] = run_trial("kernels", gpu);
  report(
      {passed ? Verdict::ok : Verdict::failed, "kernels", gpu + ": " + text, passed ? "" : gpu_advice(text)});
  return passed;
}

void check_nccl(const std::vector<std::string>& gpus, bool needed, const Report& report) {
  if (gpus.empty()) return report({Verdict::skipped, "nccl", "only tensor parallel on GPUs uses it"});
  const std::string devices = gpus.size() == 1 ? gpus[0] : gpus[0] + "," + gpus[1];
  const auto [passed, text] = run_trial(gpus.size() == 1 ? "nccl" : "shards", devices);
  if (passed) return report({Verdict::ok, "nccl", devices + ": " + text});
  report({needed ? Verdict::failed : Verdict::warning, "nccl", devices + ": " + text,
          gpu_advice(text) + (needed ? "" : " Only tensor parallel needs it.")});
}

}  // namespace

void check_devices(const std::optional<ClusterConfig>& config, const Report& report) {
  const Needs needs = config ? needs_of(*config) : Needs();
  std::vector<std::string> working;
  for (const std::string& gpu : check_driver(needs, report)) {
    if (check_gpu(gpu, report)) working.push_back(gpu);
  }
  check_nccl(working, needs.groups, report);
  check_cpu(report);
}

}  // namespace troupe::doctor
