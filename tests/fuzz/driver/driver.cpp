#include "runtime/common/error.h"
#include "tests/fuzz/driver/fuzzer.h"

#ifdef TROUPE_FUZZ

#include <cstdlib>
#include <fstream>

namespace {
troupe::fuzz::Fuzzer chosen;
}

// Runs the fuzzer that TROUPE_FUZZER names, with its seeds added to the corpus, which is the last argument.
// Given no name, it lists them.
extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  const char* name = std::getenv("TROUPE_FUZZER");
  for (const auto& fuzzer : troupe::fuzz::fuzzers()) {
    if (name == nullptr) fmt::print("{}\n", fuzzer.name);
    if (name != nullptr && fuzzer.name == name) chosen = fuzzer;
  }
  if (chosen.run == nullptr) std::exit(name == nullptr ? 0 : 2);
  int number = 0;
  for (const std::string& seed : chosen.seeds()) {
    std::ofstream(fmt::format("{}/seed-{}", (*argv)[*argc - 1], number++), std::ios::binary) << seed;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  try {
    chosen.run({data, size});
  } catch (const troupe::Error& error) {
    if (error.kind() == troupe::ErrorKind::internal) throw;
  }
  return 0;
}

#else

#include <catch2/catch.hpp>

// A fuzzer whose seeds are refused would never get past the first check.
TEST_CASE("each fuzzer's seeds are accepted") {
  for (const auto& fuzzer : troupe::fuzz::fuzzers()) {
    const std::vector<std::string> seeds = fuzzer.seeds();
    INFO(fuzzer.name);
    CHECK_FALSE(seeds.empty());
    for (size_t number = 0; number < seeds.size(); ++number) {
      INFO("seed " << number);
      CHECK_NOTHROW(fuzzer.run(seeds[number]));
    }
  }
}

#endif
