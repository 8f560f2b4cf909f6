#include "runtime/engine/devices.h"

#include <dlfcn.h>
#include <spdlog/spdlog.h>

#include <charconv>
#include <filesystem>

#include "kernels/cpu/cpu_backend.h"
#include "kernels/cuda_module.h"
#include "runtime/common/error.h"

namespace troupe {
namespace {

int count_gpus() {
  return reinterpret_cast<decltype(&troupe_cuda_device_count)>(cuda_symbol("troupe_cuda_device_count"))();
}

int gpu_number(const std::string& device) {
  constexpr std::string_view kPrefix = "cuda:";
  if (device.starts_with(kPrefix)) {
    int number = -1;
    const char* end = device.data() + device.size();
    if (std::from_chars(device.data() + kPrefix.size(), end, number).ptr == end && number >= 0) return number;
  }
  refuse("unknown device \"{}\": use cpu or cuda:N", device);
}

}  // namespace

void* cuda_symbol(const char* name) {
  const std::filesystem::path path =
      std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() / "lib/libtroupe_cuda.so";
  if (!std::filesystem::exists(path)) throw std::runtime_error("Troupe was built without CUDA");
  void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* symbol = module != nullptr ? dlsym(module, name) : nullptr;
  if (symbol == nullptr) throw std::runtime_error(dlerror());
  return symbol;
}

std::vector<std::string> detect_devices() {
  std::vector<std::string> devices;
  try {
    for (int gpu = 0, count = count_gpus(); gpu < count; ++gpu)
      devices.push_back(fmt::format("cuda:{}", gpu));
  } catch (const std::runtime_error& error) {
    spdlog::info("serving on the CPU, as no GPU can be used: {}", error.what());
  }
  if (devices.empty()) devices.emplace_back("cpu");
  return devices;
}

std::unique_ptr<kernels::Backend> open_device(const std::string& device, kernels::BackendOptions options) {
  if (device == "cpu") {
    spdlog::info("the CPU back end uses {}", kernels::cpu_instruction_sets().front());
    return kernels::make_cpu_backend(options);
  }
  options.device = gpu_number(device);
  try {
    if (const int count = count_gpus(); options.device >= count) refuse("this machine has {} GPUs", count);
    const auto create = reinterpret_cast<decltype(&troupe_cuda_create)>(cuda_symbol("troupe_cuda_create"));
    return std::unique_ptr<kernels::Backend>(create(&options));
  } catch (const std::runtime_error& error) {
    refuse("cannot use {}: {}", device, error.what());
  }
}

}  // namespace troupe
