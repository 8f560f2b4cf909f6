// Prints, as JSON, how fast THREADS threads can read memory and multiply fp32 numbers.

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>
#include <vector>

#include "kernels/cpu/mapping.h"

#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SSE4 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
#define HWY_TARGET_INCLUDE "ceilings.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace troupe::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
constexpr hn::ScalableTag<float> kFloats;

// Each returns how much it did, and leaves a result in `data` so that the compiler must do it.

double multiply(float* data, size_t rounds) {
  constexpr int kChains = HWY_TARGET == HWY_NEON ? 24 : 12;  // enough to hide an instruction's latency
  const auto factor = hn::Set(kFloats, data[0]);
  hn::Vec<decltype(kFloats)> chains[kChains];
#pragma GCC unroll 24
  for (int i = 0; i < kChains; ++i) chains[i] = hn::Set(kFloats, i);
  for (size_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (auto& chain : chains) chain = hn::MulAdd(factor, factor, chain);
  }
#pragma GCC unroll 24
  for (int i = 0; i < kChains; ++i) hn::Store(chains[i], kFloats, data + (i + 1) * hn::Lanes(kFloats));
  return 2.0 * rounds * kChains * hn::Lanes(kFloats);
}

// One core reads some streams at once faster than one, and how many is best depends on the processor.
double read_streams(float* data, size_t count, size_t streams) {
  constexpr size_t kLine = 16;
  const size_t length = count / streams / kLine * kLine - kLine;
  auto bits = hn::Zero(kFloats);
  for (size_t i = 0; i < length; i += kLine) {
    for (size_t stream = 0; stream < streams; ++stream) {
      const float* line = data + stream * length + i;
      __builtin_prefetch(line + 32 * kLine);
      bits = hn::Or(bits, hn::Load(kFloats, line));  // which brings the whole line
    }
  }
  hn::Store(bits, kFloats, data);
  return sizeof(float) * streams * length;
}

}  // namespace troupe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe {

HWY_EXPORT(multiply);
HWY_EXPORT(read_streams);

// The best rate of several tries, each with work(thread) on all threads at once.
template <class Work>
double best_rate(int threads, const Work& work) {
  double best = 0;
  for (int attempt = 0; attempt < 8; ++attempt) {
    std::vector<double> done(threads);
    const auto start = std::chrono::steady_clock::now();
    {
      std::vector<std::jthread> helpers;
      for (int thread = 1; thread < threads; ++thread)
        helpers.emplace_back([&, thread] { done[thread] = work(thread); });
      done[0] = work(0);
    }
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    best = std::max(best, done[0] * threads / time.count());
  }
  return best;
}

void print_ceilings(int threads) {
  constexpr size_t kBytes = size_t{1} << 30;  // far more than any cache
  const auto memory = kernels::cpu::map_memory(kBytes);
  std::memset(memory.get(), 0x3C, kBytes);
  const size_t each = kBytes / threads / 1024 * 256;
  const auto share = [&](int thread) { return reinterpret_cast<float*>(memory.get()) + thread * each; };

  const double flops = best_rate(
      threads, [&](int thread) { return HWY_DYNAMIC_DISPATCH(multiply)(share(thread), 40'000'000); });
  double bytes = 0;
  for (const size_t streams : {1, 2, 4, 8}) {
    const auto read = [&](int thread) {
      return HWY_DYNAMIC_DISPATCH(read_streams)(share(thread), each, streams);
    };
    bytes = std::max(bytes, best_rate(threads, read));
  }
  fmt::print("{{\"flops_per_second\": {:.4g}, \"bytes_per_second\": {:.4g}}}\n", flops, bytes);
}

}  // namespace troupe

int main(int argc, char** argv) {
  const int threads = argc == 2 ? std::atoi(argv[1]) : 0;
  if (threads < 1) {
    fmt::print(stderr, "usage: cpu_ceilings THREADS\n");
    return 2;
  }
  troupe::print_ceilings(threads);
}
#endif
