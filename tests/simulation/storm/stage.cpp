#include "tests/simulation/storm/stage.h"

namespace troupe::simulation {

void Stage::plan() {
  if (elects) heads.insert("n1");
  if (elects && !world.one_in(4)) heads.insert("n2");
  for (int i = 0, nodes = world.between(3, 5); i < nodes; ++i) {
    const std::string name = i == 0 ? "head" : fmt::format("n{}", i);
    const int workers = i == 2 ? world.between(1, 2) : world.between(0, 1);
    NodeSettings& node =
        cluster.plan(name, i <= 1 || heads.contains(name) || world.one_in(4), workers, world.between(12, 40));
    node.host_cache_bytes = size_t{32} << world.between(10, 14);
    for (EngineOptions& worker : node.workers) {
      worker.max_running = world.between(1, 8);
      worker.step_tokens = world.between(16, 64);
      worker.pipeline_depth = world.between(1, 2);
    }
    if (node.front) clients.emplace(name, cluster.connect(name));
  }
  if (elects) cluster.plan_heads({heads.begin(), heads.end()}, world.between(2000, 30'000));
  for (int i = world.between(1, 4); i > 0; --i) ledgers[fmt::format("adapter{}", i)];
}

std::string Stage::any_head() {
  const std::vector<std::string> leaders = cluster.leaders();
  return leaders.empty() || world.one_in(4) ? world.pick(heads) : world.pick(leaders);
}

}  // namespace troupe::simulation
