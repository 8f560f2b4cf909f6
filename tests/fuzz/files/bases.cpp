#include "tests/fuzz/files/bases.h"

#include <algorithm>
#include <cstring>

#include "runtime/adapter/build_pack.h"
#include "runtime/adapter/changes.h"
#include "runtime/adapter/check.h"
#include "runtime/adapter/pack_bytes.h"
#include "runtime/adapter/shard_pack.h"
#include "runtime/common/error.h"
#include "tests/support/files.h"

namespace troupe::fuzz {
namespace {

// By kernels/pack_layout.h, and not by open_pack's own reckoning.
void expect_readable(const Pack& pack, int site, const Module& module, const ModuleSlice& slice) {
  const kernels::SiteChange& change = pack.directory.sites.at(site);
  const size_t outputs = is_embedding(module)              ? slice.columns.count
                         : module.kind == ModuleKind::head ? pack.directory.vocab
                                                           : slice.row_count();
  const auto holds = [&](size_t first, size_t bytes) {
    return bytes == 0 || first * kernels::kTileBytes + bytes <= pack.tiles.size();
  };
  const auto matrix = [](size_t rank, size_t width) {
    return kernels::matrix_tiles(rank, width) * kernels::kTileBytes;
  };
  const size_t later = std::max(module.experts - 1, 0) * size_t{kernels::kTileBytes};
  expect(holds(change.down, later * change.down_step + matrix(change.rank, change.inputs)),
         "down lies in the pack");
  expect(holds(change.up, later * change.up_step + matrix(change.rank, outputs)), "up lies in the pack");
  for (const kernels::TileIndex vector : {change.gain, change.shift})
    expect(vector == 0 || holds(vector, outputs * sizeof(float)), "a vector lies in the pack");
  expect(holds(change.row_ids, change.row_count * sizeof(int32_t)), "row ids lie in the pack");
  expect(holds(change.rows, matrix(change.row_count, slice.columns.count)), "rows lie in the pack");
}

}  // namespace

const std::vector<Base>& bases() {
  static const std::vector<Base> kBases = [] {
    std::vector<Base> all;
    for (const std::string name :
         {"llama", "qwen3", "gpt2", "internlm2", "gemma3", "gpt_oss", "qwen3_5_text"}) {
      Base& base = all.emplace_back(Base{read_architecture(test::source_path("tests/data/models/" + name))});
      base.weights = open_checkpoint(test::source_path("tests/data/models/" + name), base.model);
      for (const auto& entry :
           std::filesystem::directory_iterator(test::source_path("tests/data/adapters/" + name)))
        base.adapters.push_back(entry);
      std::ranges::sort(base.adapters);
    }
    return all;
  }();
  return kBases;
}

const Base& take_base(std::string_view& input) {
  if (input.empty()) refuse("no base is chosen");
  const auto choice = static_cast<uint8_t>(input[0]);
  input.remove_prefix(1);
  return bases()[choice % bases().size()];
}

void expect(bool condition, const char* claim) {
  if (!condition) throw std::logic_error(std::string("expected: ") + claim);
}

void serve(const AdapterContent& content, const Base& base) {
  const AdapterSummary summary = check_adapter(content, base.model, "base");
  describe(summary);
  const Pack pack = build_pack(content, base.model, *base.weights, allocate_plain);
  expect(pack.tiles.size() <= summary.pack_bytes, "the summary bounds the pack");
  try {
    open_pack(pack.storage, pack.bytes.size(), base.model);
  } catch (const Error& error) {
    throw std::logic_error(std::string("a peer would refuse it: ") + error.what());
  }
  use_pack(pack, base.model);
}

void use_pack(const Pack& pack, const Architecture& model) {
  for (const kernels::Shard shard : {kernels::Shard{0, 1}, {0, 2}, {1, 2}}) {
    const Sharding sharding = shard_model(model, shard);
    const Pack part = shard.count == 1 ? pack : shard_pack(pack, model, sharding, allocate_plain);
    for (int site = 0; site < model.shape.sites; ++site)
      expect_readable(part, site, model.modules[site], sharding.sites[site]);
  }
}

}  // namespace troupe::fuzz
