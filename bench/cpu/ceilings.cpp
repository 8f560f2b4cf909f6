// Prints, as JSON, how many operations a second THREADS threads can do in registers, and how many bytes a
// second they can read from a block of BYTES bytes. An instruction that the processor lacks has the rate 0.

#include <fmt/core.h>
#include <sched.h>

#include <algorithm>
#include <barrier>
#include <chrono>
#include <cstring>
#include <functional>
#include <numeric>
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

double multiply_fp32(float* data, size_t rounds) {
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

// Reads `streams` runs of `length` floats side by side, and prefetches `ahead` floats on in each: into the
// first cache, or with `outer` into the second.
double read_streams(float* data, size_t length, size_t streams, size_t ahead, bool outer) {
  constexpr size_t kLine = 16;
  auto bits = hn::Zero(kFloats);
  for (size_t i = 0; i < length; i += kLine) {
    for (size_t stream = 0; stream < streams; ++stream) {
      const float* line = data + stream * length + i;
      if (outer)
        __builtin_prefetch(line + ahead, 0, 2);
      else if (ahead > 0)
        __builtin_prefetch(line + ahead, 0, 3);
      bits = hn::Or(bits, hn::Load(kFloats, line));  // which brings the whole line
    }
  }
  hn::Store(bits, kFloats, data);
  return sizeof(float) * streams * length;
}

}  // namespace troupe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
#if HWY_ARCH_X86
#include <immintrin.h>
#endif

namespace troupe {

HWY_EXPORT(multiply_fp32);
HWY_EXPORT(read_streams);

using Clock = std::chrono::steady_clock;
// Does a fraction of a millisecond's work on the given thread's share of memory, and returns how much.
using Work = std::function<double(int thread)>;

constexpr size_t kRounds = 20'000;
constexpr size_t kPiece = 1 << 20;  // floats that one call reads

// New threads often start on one core, and the system would take much of the span to part them.
void run_on_own_core(int thread) {
  cpu_set_t cores;
  sched_getaffinity(0, sizeof(cores), &cores);
  int index = 0;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores) && index++ != thread) CPU_CLR(core, &cores);
  }
  sched_setaffinity(0, sizeof(cores), &cores);
}

void on_each_core(int threads, const std::function<void(int thread)>& task) {
  std::vector<std::jthread> workers;
  workers.reserve(threads);
  for (int thread = 0; thread < threads; ++thread) {
    workers.emplace_back([&, thread] {
      run_on_own_core(thread);
      task(thread);
    });
  }
}

// Every thread works for the same time, so a slow core holds up no other.
double rate(int threads, const Work& work) {
  constexpr std::chrono::milliseconds kSpan(20);
  std::vector<double> done(threads);
  std::vector<Clock::time_point> ends(threads);
  Clock::time_point start;
  std::barrier ready(threads, [&]() noexcept { start = Clock::now(); });
  on_each_core(threads, [&](int thread) {
    ready.arrive_and_wait();
    double sum = 0;
    while (Clock::now() < start + kSpan) sum += work(thread);
    done[thread] = sum;
    ends[thread] = Clock::now();
  });
  const std::chrono::duration<double> time = std::ranges::max(ends) - start;
  return std::reduce(done.begin(), done.end()) / time.count();
}

// One try says little on a shared machine, so the faster half of the ways is tried again and again.
double best_rate(int threads, const std::vector<Work>& ways) {
  std::vector<std::pair<double, const Work*>> ranking;
  ranking.reserve(ways.size());
  for (const Work& way : ways) ranking.emplace_back(0, &way);
  for (int pass = 0; pass < 8; ++pass) {
    for (auto& [best, way] : ranking) best = std::max(best, rate(threads, *way));
    std::ranges::sort(ranking, std::greater());
    ranking.resize((ranking.size() + 1) / 2);
  }
  return ranking.front().first;
}

// One thread's memory. It is read round and round, as decoding reads the weights.
class alignas(64) Share {
 public:
  explicit Share(size_t bytes)
      : pieces_(bytes / sizeof(float) / kPiece + 1),
        memory_(kernels::cpu::map_memory(pieces_ * kPiece * sizeof(float))) {}

  void fill() { std::memset(memory_.get(), 0x3C, pieces_ * kPiece * sizeof(float)); }
  float* first_piece() { return reinterpret_cast<float*>(memory_.get()); }
  float* next_piece() { return first_piece() + turns_++ % pieces_ * kPiece; }

 private:
  size_t pieces_;
  std::shared_ptr<std::byte> memory_;
  size_t turns_ = 0;
};

// How many streams a core reads fastest, and with what prefetching, depends on the processor.
double read_rate(std::vector<Share>& shares) {
  constexpr std::pair<size_t, bool> kPrefetches[] = {{0, false}, {128, false}, {512, false}, {1024, true}};
  std::vector<Work> ways;
  for (const size_t streams : {1, 2, 3, 4, 6, 8, 12}) {
    // The streams start in different sets of the caches.
    const size_t length = kPiece / streams / 1024 * 1024 - 80;
    for (const auto& prefetch : kPrefetches) {
      ways.emplace_back([=, &shares](int thread) {
        return HWY_DYNAMIC_DISPATCH(read_streams)(shares[thread].next_piece(), length, streams,
                                                  prefetch.first, prefetch.second);
      });
    }
  }
  return best_rate(static_cast<int>(shares.size()), ways);
}

#if HWY_ARCH_X86
[[gnu::target("avx512f,avx512bw,avx512bf16")]] double multiply_bf16(float* data, size_t rounds) {
  constexpr int kChains = 24;
  const auto factor = reinterpret_cast<__m512bh>(_mm512_set1_ps(data[0]));
  __m512 chains[kChains];
#pragma GCC unroll 24
  for (int i = 0; i < kChains; ++i) chains[i] = _mm512_set1_ps(static_cast<float>(i));
  for (size_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (auto& chain : chains) chain = _mm512_dpbf16_ps(chain, factor, factor);
  }
#pragma GCC unroll 24
  for (size_t i = 0; i < kChains; ++i) _mm512_store_ps(data + (i + 1) * 16, chains[i]);
  return 2.0 * rounds * kChains * 32;
}
#endif

void print_ceilings(int threads, size_t bytes) {
  std::vector<Share> shares;
  shares.reserve(threads);
  for (int thread = 0; thread < threads; ++thread) shares.emplace_back(bytes / threads);
  // Memory lies on the socket of the core that first touches it.
  on_each_core(threads, [&](int thread) { shares[thread].fill(); });

  const auto multiply_rate = [&](double (*multiply)(float*, size_t)) {
    return best_rate(threads, {[&](int thread) { return multiply(shares[thread].first_piece(), kRounds); }});
  };
  const double fp32 = multiply_rate(
      [](float* data, size_t rounds) { return HWY_DYNAMIC_DISPATCH(multiply_fp32)(data, rounds); });
  double bf16 = 0;
#if HWY_ARCH_X86
  if (__builtin_cpu_supports("avx512bf16")) bf16 = multiply_rate(multiply_bf16);
#endif
  fmt::print("{{\"fp32\": {:.4g}, \"bf16\": {:.4g}, \"reads\": {:.4g}}}\n", fp32, bf16, read_rate(shares));
}

}  // namespace troupe

int main(int argc, char** argv) {
  const int threads = argc == 3 ? std::atoi(argv[1]) : 0;
  const long long bytes = argc == 3 ? std::atoll(argv[2]) : 0;
  if (threads < 1 || bytes < 1) {
    fmt::print(stderr, "usage: cpu_ceilings THREADS BYTES\n");
    return 2;
  }
  troupe::print_ceilings(threads, bytes);
}
#endif
