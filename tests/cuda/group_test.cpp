// A group of one shard makes the calls of any other, so it runs NCCL on a single GPU.

#include <catch2/catch.hpp>

#include "tests/kernels/plain_model.h"
#include "tests/kernels/subject.h"

namespace troupe::kernels::conformance {
namespace {

struct NoPeers : Peers {
  void all_reduce(std::span<float>) override {}
  void broadcast(std::span<std::byte>) override {}
};

constexpr BackendOptions kSmallest{.shape = {1, 64, 64, 1, 1, 64, 40, 1}, .limits = {1, 1, 1}};

}  // namespace

TEST_CASE("The back end starts", "[device]") {
  const auto backend = backends_under_test().front().make(kSmallest);
  CHECK(backend->memory().free_bytes > 0);
}

TEST_CASE("A group's sums are recorded, aborted and made again", "[nccl]") {
  const auto backend = backends_under_test().front().make(kSmallest);
  const Table values = random_table(40, 64, 1, 1);
  const Embedding table{backend->load_matrix(40, 64, [&](int first_row, std::span<Bf16> rows) {
    std::transform(values[first_row], values[first_row] + rows.size(), rows.data(), to_bf16);
  })};
  const Head head{{table.table, nullptr, {{0, 0, 40}}}};
  const auto rows = backend->make_activations(64);
  backend->create_pool(1);

  const auto submit = [&](TokenId token) {
    const SampleRow greedy{.vocab = 40, .sampling = {.temperature = 0}};
    backend->submit({.tokens = {token}, .slices = {{0, 1, 0, 0, 1}}, .pages = {0}, .samples = {greedy}}, [&] {
      backend->embed(table, *rows);
      backend->all_reduce(*rows);
      backend->sample(head, *rows);
    });
  };
  for (int round = 0; round < 2; ++round) {
    backend->join_group(std::make_shared<NoPeers>());
    for (const TokenId token : {3, 39, 17}) {
      submit(token);
      CHECK(backend->collect().at(0).chosen.token == token);  // a row is most like itself
    }
    submit(1);
    submit(2);
    backend->abort_group();
    CHECK_THROWS_WITH(backend->collect(), Catch::Contains("group has broken"));
  }
}

}  // namespace troupe::kernels::conformance
