// Prints, as JSON, the best rate of oneDNN's bf16 product over the given shapes of weights. This is the
// ceiling for AMX, whose rate in registers no product comes near. OMP_NUM_THREADS sets the threads.

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <oneapi/dnnl/dnnl.hpp>
#include <random>

namespace {

using Clock = std::chrono::steady_clock;
using Type = dnnl::memory::data_type;
using Layout = dnnl::memory::format_tag;

// Zeros would draw less power than real numbers, and so allow a higher clock.
dnnl::memory random_memory(const dnnl::memory::desc& description, const dnnl::engine& engine) {
  dnnl::memory memory(description, engine);
  std::generate_n(static_cast<uint16_t*>(memory.get_data_handle()), description.get_size() / 2,
                  [bits = std::minstd_rand()]() mutable { return 0x3C00 | (bits() & 0x80FF); });
  return memory;
}

double flops_per_second(int64_t rows, int64_t outputs, int64_t inputs) {
  const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  dnnl::stream stream(engine);
  const dnnl::matmul::desc shapes({{rows, inputs}, Type::bf16, Layout::ab},
                                  {{inputs, outputs}, Type::bf16, Layout::any},
                                  {{rows, outputs}, Type::f32, Layout::ab});
  const dnnl::matmul::primitive_desc plan(shapes, engine, /*allow_empty=*/true);
  if (!plan) return 0;  // oneDNN has no bf16 product for this processor.
  const dnnl::matmul product(plan);
  const std::unordered_map<int, dnnl::memory> operands{
      {DNNL_ARG_SRC, random_memory(plan.src_desc(), engine)},
      {DNNL_ARG_WEIGHTS, random_memory(plan.weights_desc(), engine)},
      {DNNL_ARG_DST, dnnl::memory(plan.dst_desc(), engine)}};

  std::chrono::duration<double> best = std::chrono::hours(1);
  const auto end = Clock::now() + std::chrono::milliseconds(40);
  for (int run = 0; run < 2 || Clock::now() < end; ++run) {
    const auto start = Clock::now();
    product.execute(stream, operands);
    stream.wait();
    best = std::min<std::chrono::duration<double>>(best, Clock::now() - start);
  }
  return 2.0 * static_cast<double>(rows * outputs * inputs) / best.count();
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 3 || argc % 2 == 0) {
    fmt::print(stderr, "usage: onednn_ceiling OUTPUTS INPUTS [OUTPUTS INPUTS]...\n");
    return 2;
  }
  double best = 0;
  for (int i = 1; i < argc; i += 2) {
    for (const int rows : {128, 512})
      best = std::max(best, flops_per_second(rows, std::stoll(argv[i]), std::stoll(argv[i + 1])));
  }
  fmt::print("{{\"onednn\": {:.4g}}}\n", best);
} catch (const std::exception& error) {
  fmt::print(stderr, "onednn_ceiling: {}\n", error.what());
  return 1;
}
