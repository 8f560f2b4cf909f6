// The conformance tests on the emulated CUDA back end, and what only it needs checked.

#include <catch2/catch.hpp>
#include <fstream>

#include "kernels/cuda/ceilings.h"
#include "kernels/cuda/handles.h"
#include "kernels/cuda/step_tables.h"
#include "kernels/cuda_module.h"
#include "kernels/footprint.h"
#include "tests/cuda/graph_tools.h"
#include "tests/support/files.h"

namespace troupe::kernels::conformance {
namespace {

std::unique_ptr<Backend> make_emulated(const BackendOptions& options) {
  return std::unique_ptr<Backend>(troupe_cuda_create(&options));
}

const Subject kEmulated{"emulated CUDA", make_emulated};

// The first shard to broadcast leads.
struct PeersInTurn : Peers {
  void all_reduce(std::span<float>) override {}
  void broadcast(std::span<std::byte> bytes) override {
    if (leaders.empty()) leaders.assign(bytes.begin(), bytes.end());
    std::ranges::copy(leaders, bytes.begin());
  }

  std::vector<std::byte> leaders;
};

}  // namespace

std::vector<Subject> backends_under_test() { return {kEmulated}; }

std::optional<int> graph_launches() { return emulator::graph_launches(); }

TEST_CASE("A restarted shard replays graphs when its leader does") {
  const PlainModel model({.bare = true});
  std::vector<Sequence> sequences(3, {random_tokens(6, model.spec.vocab, 1)});
  const auto replays = [&](Rig& shard) {
    const int before = emulator::graph_launches();
    decode_in_turns(shard, sequences);
    return emulator::graph_launches() - before;
  };
  Rig leader(kEmulated, model, 1 << 20);
  replays(leader);  // which grows its tables
  const ScopedVariable no_graphs("TROUPE_CUDA_GRAPHS", "0");
  Rig restarted(kEmulated, model, 1 << 20);

  const auto peers = std::make_shared<PeersInTurn>();
  for (Rig* shard : {&leader, &restarted}) shard->backend().join_group(peers);
  CHECK(replays(leader) == 4);
  CHECK(replays(restarted) == 4);
}

TEST_CASE("Split keys fit a recorded grid and the buffer of partial results") {
  const BackendOptions options{.shape = {1, 32, 32, 32, GENERATE(1, 8), 128, 64, 1},
                               .limits = {256, 256, 256}};
  const cuda::Capacity capacity(options);
  for (const int requests : {1, 3, 16, 250}) {
    StepPlan plan{.pages = std::vector<PageId>(8192)};
    for (int i = 0; i < requests; ++i) {
      plan.tokens.push_back(0);
      plan.slices.push_back({i, 1, i == 0 ? 131071 : i * 37 % 2000, 0, 8192});
    }
    const cuda::StepTables tables(plan, capacity, 132);
    CAPTURE(requests);
    CHECK(tables.shape.split_keys);
    CHECK(tables.shape.recordable());
    CHECK(std::ssize(tables.work_valid) == tables.shape.decode_blocks);
    CHECK(tables.first_partial.back() <= capacity.partials);
  }
}

TEST_CASE("The highest rank fits a large model with the smallest steps") {
  const cuda::Capacity capacity({.shape = {1, 8192, 28672, 64, 8, 128, 64, 1}, .limits = {1, 1, 1}});
  const PackDirectory adapter{{{.rank = 16384}}, 64};
  const StepPlan plan{
      .tokens = {0}, .slices = {{0, 1, 0, 0, 1}}, .segments = {{0, 1, 1, 1, &adapter}}, .pages = {0, 1}};
  CHECK(cuda::StepTables(plan, capacity, 132).shape.waves == 1);
}

TEST_CASE("The footprint is what the back end allocates") {
  const BackendOptions options{.shape = {2, 128, 192, 4, 2, GENERATE(64, 96), 1001, 8},
                               .limits = {50, 11, 20},
                               .packed_inputs = GENERATE(0, 192),
                               .reorders_inputs = GENERATE(false, true),
                               .kv_type = GENERATE(KvType::bf16, KvType::fp8)};
  const std::vector<int> widths{128, 768, 384};
  const auto backend = make_emulated(options);
  std::vector<std::unique_ptr<Activations>> rows;
  rows.reserve(widths.size());
  for (const int width : widths) rows.push_back(backend->make_activations(width));
  backend->create_pool(3);
  backend->submit({.tokens = {0}, .slices = {{0, 1, 0, 0, 1}}, .pages = {0}}, [] {});
  backend->collect();

  const Footprint footprint = cuda_footprint(options, widths);
  const MemoryInfo memory = backend->memory();
  CHECK(footprint.page_bytes == backend->page_bytes());
  CHECK(footprint.workspace_bytes + 3 * footprint.page_bytes == memory.total_bytes - memory.free_bytes);
}

TEST_CASE("A GPU that the machine lacks is refused") {
  CHECK_THROWS_WITH(make_emulated({.device = 3}), Catch::Contains("there is no cuda:3"));
}

TEST_CASE("The trace has a line for each step") {
  const test::TempFolder folder;
  const ScopedVariable trace("TROUPE_CUDA_TRACE", (folder.path() / "trace").c_str());
  const PlainModel model({.bare = true});
  Rig(kEmulated, model, 1 << 20).score({{random_tokens(6, model.spec.vocab, 1)}}, {3, 1});
  std::ifstream file(folder.path() / "trace");
  std::vector<std::string> lines;
  for (std::string line; std::getline(file, line);) lines.push_back(line);
  REQUIRE(lines.size() == 4);
  CHECK_THAT(lines[0],
             Catch::StartsWith(R"({"device":0,"tokens":3,"requests":1,"adapters":0,"idle_seconds":0,)"));
}

TEST_CASE("Ceilings are measured") {
  GpuCeilings ceilings{};
  troupe_cuda_measure_ceilings(0, 32, &ceilings);
  CHECK(std::string(ceilings.name) == "lane emulator");
  CHECK(std::min({ceilings.memory_bytes_per_second, ceilings.upload_bytes_per_second, ceilings.flops}) > 0);
}

}  // namespace troupe::kernels::conformance
