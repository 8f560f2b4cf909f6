#include <atomic>
#include <catch2/catch.hpp>
#include <cmath>

#include "kernels/cpu/cpu_backend.h"
#include "kernels/cpu/host_limits.h"
#include "kernels/cpu/simd.h"
#include "kernels/cpu/thread_pool.h"
#include "tests/kernels/rig.h"
#include "tests/support/files.h"

namespace troupe::kernels::conformance {

std::vector<Subject> backends_under_test() {
  std::vector<Subject> subjects;
  for (const std::string& name : cpu_instruction_sets()) {
    subjects.push_back({name,
                        [name](const BackendOptions& options) { return make_cpu_backend_for(name, options); },
                        Rounding::keys_and_values});
  }
  return subjects;
}

TEST_CASE("A token's result depends on neither the threads nor the batch") {
  const Packing packing = GENERATE(Packing::none, Packing::nf4, Packing::fp8);
  const PlainModel model(
      {.hidden = 128, .intermediate = 192, .heads = 4, .kv_heads = 2, .window = 21, .packing = packing});
  const PlainAdapter adapter(model, {.rank = 20, .table_rank = 4, .gains = true, .replace_every = 3}, 1);
  const Sequence tuned{random_tokens(70, adapter.vocab, 1), &adapter};
  const Sequence other{random_tokens(45, model.spec.vocab, 2)};
  const auto logprobs = [](const std::vector<SampleResult>& results) {
    std::vector<float> values;
    for (const SampleResult& result : results)
      values.insert(values.end(), {result.chosen.logprob, result.top[0].logprob});
    return values;
  };
  for (const Subject& subject : backends_under_test()) {
    CAPTURE(subject.name);
    const auto alone = logprobs(Rig(subject, model, 1 << 20, 1).score({tuned}, {1})[0]);
    CHECK(alone == logprobs(Rig(subject, model, 1 << 20, 2).score({tuned}, {70})[0]));
    CHECK(alone == logprobs(Rig(subject, model, 1 << 20, 5).score({other, tuned}, {2, 5, 33, 11})[1]));
  }
}

// The tolerance of a whole model would hide the difference between two kinds of GELU.
TEST_CASE("Activations are accurate to fp32") {
  std::vector<float> x(4096), y(x.size());
  for (size_t i = 0; i < x.size(); ++i) x[i] = std::sinh((i - 2048.0) / 300);
  for (const cpu::Simd* simd : cpu::supported_simd()) {
    for (const Activation function : {Activation::silu, Activation::gelu, Activation::gelu_tanh}) {
      simd->activate(function, x.data(), nullptr, x.size(), y.data());
      int wrong = 0;
      for (size_t i = 0; i < x.size(); ++i)
        wrong += !(std::abs(y[i] - activated(function, x[i])) <= 0x1p-20 * std::abs(x[i]));
      CAPTURE(name_of(*simd), function);
      CHECK(wrong == 0);
    }
  }
}

TEST_CASE("The thread pool runs each task once, with more threads than cores") {
  cpu::ThreadPool pool(8);
  std::vector<int> runs(61);
  std::vector<int> expected(runs.size());
  for (size_t job = 0; job < 5000; ++job) {
    const size_t count = job % runs.size();
    pool.run(count, size_t{1} << 40, [&](size_t task) { ++runs[task]; });
    for (size_t task = 0; task < count; ++task) ++expected[task];
  }
  CHECK(runs == expected);
}

TEST_CASE("Helpers that fell asleep join the next job") {
  cpu::ThreadPool pool(3);
  for (int job = 0; job < 20; ++job) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    std::atomic<int> arrived = 0;
    pool.run(3, size_t{1} << 40, [&](size_t) {
      ++arrived;
      while (arrived < 3) std::this_thread::yield();
    });
    REQUIRE(arrived == 3);
  }
}

TEST_CASE("Control groups limit cores and memory") {
  const test::TempFolder root;
  root.write("proc/meminfo", "MemTotal: 8000 kB\nMemFree: 100 kB\nMemAvailable: 6000 kB\n");
  const MemoryInfo unlimited = cpu::usable_memory(root.path());
  CHECK(unlimited.total_bytes == 8000 * 1024);
  CHECK(unlimited.free_bytes == 6000 * 1024);

  SECTION("version 2, on an ancestor") {
    root.write("proc/self/cgroup", "0::/pod/worker\n");
    root.write("sys/fs/cgroup/pod/worker/memory.max", "max\n");
    root.write("sys/fs/cgroup/pod/worker/cpu.max", "max 100000\n");
    root.write("sys/fs/cgroup/pod/memory.max", "5000\n");
    root.write("sys/fs/cgroup/pod/memory.current", "3000\n");
    root.write("sys/fs/cgroup/pod/memory.stat", "anon 2000\ninactive_file 700\nactive_file 300\n");
    root.write("sys/fs/cgroup/pod/cpu.max", "50000 100000\n");
  }
  SECTION("version 1, in a container that sees only its own group") {
    root.write("proc/self/cgroup", "5:memory:/docker/1f\n4:cpu,cpuacct:/docker/1f\n");
    root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
    root.write("sys/fs/cgroup/memory/memory.usage_in_bytes", "3000\n");
    root.write("sys/fs/cgroup/memory/memory.stat", "total_inactive_file 1000\n");
    root.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000\n");
    root.write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  }
  const MemoryInfo limited = cpu::usable_memory(root.path());
  CHECK(limited.total_bytes == 5000);
  CHECK(limited.free_bytes == 3000);
  CHECK(cpu::usable_cores(root.path()) == 1);
}

}  // namespace troupe::kernels::conformance
