#include <atomic>
#include <catch2/catch.hpp>
#include <cmath>

#include "kernels/cpu/cpu_backend.h"
#include "kernels/cpu/host_limits.h"
#include "kernels/cpu/simd.h"
#include "kernels/cpu/thread_pool.h"
#include "tests/kernels/cpu/stand_ins/stand_ins.h"
#include "tests/kernels/rig.h"
#include "tests/support/files.h"

namespace troupe::kernels::conformance {

namespace {

std::vector<const cpu::Simd*> all_simd() {
  std::vector<const cpu::Simd*> sets = cpu::supported_simd();
  for (const cpu::Simd* stand_in : cpu::stand_in_simd()) sets.push_back(stand_in);
  return sets;
}

}  // namespace

std::vector<Subject> backends_under_test() {
  std::vector<Subject> subjects;
  for (const cpu::Simd* simd : all_simd()) {
    subjects.push_back(
        {simd->name, [simd](const BackendOptions& options) { return make_cpu_backend(options, *simd); },
         simd->operand_bytes == sizeof(float) ? Rounding::keys_and_values : Rounding::activations});
  }
  return subjects;
}

namespace {

std::vector<float> logprobs(const std::vector<SampleResult>& results) {
  std::vector<float> values;
  for (const SampleResult& result : results)
    values.insert(values.end(), {result.chosen.logprob, result.top[0].logprob});
  return values;
}

}  // namespace

TEST_CASE("A token's result depends on neither the threads nor the batch") {
  const Packing packing = GENERATE(Packing{}, from_range(every_packing()));
  const PlainModel model(
      {.hidden = 128, .intermediate = 192, .heads = 4, .kv_heads = 2, .window = 21, .packing = packing});
  const PlainAdapter adapter(model, {.rank = 20, .table_rank = 4, .gains = true, .replace_every = 3}, 1);
  const Sequence tuned{random_tokens(70, adapter.vocab, 1), &adapter};
  const Sequence other{random_tokens(45, model.spec.vocab, 2)};
  for (const Subject& subject : backends_under_test()) {
    CAPTURE(subject.name);
    const auto alone = logprobs(Rig(subject, model, 1 << 20, 1).score({tuned}, {1})[0]);
    CHECK(alone == logprobs(Rig(subject, model, 1 << 20, 2).score({tuned}, {70})[0]));
    CHECK(alone == logprobs(Rig(subject, model, 1 << 20, 5).score({other, tuned}, {2, 5, 33, 11})[1]));
  }
}

TEST_CASE("Blocks of inputs and panels of strips change no result") {
  const Packing packing = GENERATE(Packing{}, from_range(every_packing()));
  const PlainModel model(
      {.layers = 1, .hidden = 64, .intermediate = 1216, .heads = 2, .biases = true, .packing = packing});
  const Sequence sequence{random_tokens(75, model.spec.vocab, 1)};
  for (const Subject& subject : backends_under_test()) {
    CAPTURE(subject.name, packing.codes, packing.group);
    const auto alone =
        logprobs(Rig(subject, model, 1 << 20, 1).score({sequence}, {1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 17})[0]);
    CHECK(alone == logprobs(Rig(subject, model, 1 << 20, 1).score({sequence}, {75})[0]));
    CHECK(alone == logprobs(Rig(subject, model, 1 << 20, 3).score({sequence}, {75})[0]));
  }
}

TEST_CASE("Splitting a long stream's keys over threads changes no result") {
  // The first layer's window leaves the first span and ends inside a page. The second layer sees all.
  const PlainModel model({.hidden = 32, .intermediate = 32, .heads = 3, .vocab = 37, .window = 270});
  const Sequence sequence{random_tokens(2 * cpu::kSpanKeys + 40, model.spec.vocab, 1)};
  for (const Subject& subject : backends_under_test()) {
    CAPTURE(subject.name);
    const auto whole = logprobs(Rig(subject, model, 1 << 20, 1).score({sequence}, {100})[0]);
    CHECK(whole == logprobs(Rig(subject, model, 1 << 20, 3).score({sequence}, {100, 100, 1, 2, 9})[0]));
    CHECK(whole == logprobs(Rig(subject, model, 1 << 20, 2).score({sequence}, {1})[0]));
  }
}

// Earlier tokens' pages may be shared with other requests.
TEST_CASE("A value that overflows spoils only the queries that see its token") {
  constexpr int kSize = 32;
  const float overflow = GENERATE(INFINITY, NAN, 3.4e38F);
  for (const cpu::Simd* simd : all_simd()) {
    const std::vector<float> ones(kSize, 1);
    std::vector<float> spoiled = ones;
    spoiled[5] = overflow;
    std::vector<Bf16> block(cpu::kv_block_elements(kSize), to_bf16(NAN));
    for (int token = 0; token < 3; ++token) {
      simd->store_kv(ones.data(), (token == 2 ? spoiled : ones).data(), kSize, token, block.data());
    }
    std::vector<float> query = ones;
    cpu::Operands queries =
        simd->operands({query.data(), 0, 1}, kSize, reinterpret_cast<std::byte*>(query.data()), 0);
    queries.count = 2;
    const std::array<const Bf16*, 1> blocks{block.data()};
    float gathered[2][cpu::gathered_stride(kSize)];
    simd->attend_span({queries, {{{0, 2}, {0, 3}}}, blocks, kSize, 0},
                      {gathered[0], std::size(gathered[0]), 2});
    CAPTURE(simd->name, overflow);
    CHECK(gathered[0][5] == 2);
    CHECK(gathered[0][cpu::total_weight_at(kSize)] == 2);
    CHECK(std::isnan(gathered[1][cpu::total_weight_at(kSize)]));
  }
}

TEST_CASE("TROUPE_CPU_INSTRUCTIONS chooses an instruction set, or is refused by name") {
  const char* given = std::getenv("TROUPE_CPU_INSTRUCTIONS");
  const std::string before = given ? given : "";
  std::string plainest = cpu::supported_simd().back()->name;
  setenv("TROUPE_CPU_INSTRUCTIONS",
         (static_cast<char>(std::tolower(plainest[0])) + plainest.substr(1)).c_str(), 1);
  CHECK(cpu_instruction_sets().front() == plainest);
  setenv("TROUPE_CPU_INSTRUCTIONS", "MMX", 1);
  CHECK_THROWS_WITH(cpu_instruction_sets(), Catch::Contains("\"MMX\"") && Catch::Contains(plainest));
  setenv("TROUPE_CPU_INSTRUCTIONS", before.c_str(), 1);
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
      CAPTURE(simd->name, function);
      CHECK(wrong == 0);
    }
  }
}

TEST_CASE("The thread pool runs each task once, with more threads than cores") {
  cpu::ThreadPool pool(GENERATE(8, 70));
  std::vector<int> runs(161);
  std::vector<int> expected(runs.size());
  for (size_t job = 0; job < 40'000 / pool.size(); ++job) {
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
