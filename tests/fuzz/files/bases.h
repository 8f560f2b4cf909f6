#pragma once

// The tiny models of tests/data, for fuzzers that take an adapter as far as a worker would.

#include <filesystem>
#include <vector>

#include "runtime/adapter/content.h"
#include "runtime/adapter/pack.h"
#include "runtime/model/weights.h"

namespace troupe::fuzz {

struct Base {
  Architecture model;
  std::unique_ptr<Weights> weights;
  std::vector<std::filesystem::path> adapters;
};

const std::vector<Base>& bases();
// Takes the first byte of `input`, which chooses one.
const Base& take_base(std::string_view& input);

// Throws what the driver counts as a finding.
void expect(bool condition, const char* claim);

// Checks the adapter, packs it and uses the pack.
void serve(const AdapterContent& content, const Base& base);
// Holds the pack, and its parts for two shards, to what the kernels will read of them.
void use_pack(const Pack& pack, const Architecture& model);

}  // namespace troupe::fuzz
