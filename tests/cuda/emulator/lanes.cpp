// Runs a kernel's threads as fibers. A warp runs as far as it can before the next one starts, and every
// other block takes its warps backwards, so that a missing barrier gives a wrong answer.

#include <algorithm>
#include <array>
#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <cstdio>
#include <cstdlib>
#include <span>

#include "kernels/cuda/ptx.cuh"

namespace troupe::emulator {
namespace {

namespace context = boost::context;

constexpr unsigned kWarpSize = 32;
constexpr unsigned kMaxThreads = 1024;

enum class Wait { nothing, shuffle, mma, barrier, exited };

struct Lane {
  context::fiber fiber;
  context::fiber scheduler;
  Wait wait = Wait::exited;
  uint32_t offered = 0;
  uint32_t received = 0;
  int distance = 0;
  std::array<uint32_t, 4> a{};
  std::array<uint32_t, 2> b{};
  float* c = nullptr;
};

// Never destroyed: the fibers serve every kernel, and unwinding them at exit would only upset sanitizers.
std::array<Lane, kMaxThreads>& all_lanes() {
  static auto* lanes = new std::array<Lane, kMaxThreads>;
  return *lanes;
}

Lane* running_lane = nullptr;
const std::function<void()>* kernel_thread = nullptr;

void wait_for(Wait wait) {
  Lane& lane = *running_lane;
  lane.wait = wait;
  lane.scheduler = std::move(lane.scheduler).resume();
}

void resume(Lane& lane) {
  if (!lane.fiber) {
    lane.fiber = context::fiber(std::allocator_arg, context::protected_fixedsize_stack(128 << 10),
                                [&lane](context::fiber&& scheduler) -> context::fiber {
                                  lane.scheduler = std::move(scheduler);
                                  while (true) {
                                    (*kernel_thread)();
                                    wait_for(Wait::exited);
                                  }
                                });
  }
  running_lane = &lane;
  threadIdx.x = &lane - all_lanes().data();
  lane.fiber = std::move(lane.fiber).resume();
}

float half_of(uint32_t pair, unsigned which) {
  return __uint_as_float(which == 0 ? pair << 16 : pair & 0xFFFF0000);
}

// mma.m16n8k16, with the rows and columns that the PTX manual gives each lane's element i.
void multiply_fragments(std::span<Lane> warp) {
  float a[16][16];
  float b[16][8];
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    const unsigned group = lane >> 2;
    const unsigned in_group = lane % 4;
    for (unsigned i = 0; i < 8; ++i) {
      const unsigned row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
      a[row][in_group * 2 + (i & 1) + (i < 4 ? 0 : 8)] = half_of(warp[lane].a[i / 2], i & 1);
    }
    for (unsigned i = 0; i < 4; ++i)
      b[in_group * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = half_of(warp[lane].b[i / 2], i & 1);
  }
  float product[16][8] = {};
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
      for (int column = 0; column < 8; ++column) product[row][column] += a[row][k] * b[k][column];
    }
  }
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    for (unsigned i = 0; i < 4; ++i)
      warp[lane].c[i] += product[(lane >> 2) + (i < 2 ? 0 : 8)][lane % 4 * 2 + (i & 1)];
  }
}

// Until every lane has exited or reached a barrier.
void run_warp(std::span<Lane> warp) {
  while (true) {
    for (Lane& lane : warp) {
      if (lane.wait == Wait::nothing) resume(lane);
    }
    if (std::ranges::all_of(warp, [](const Lane& lane) { return lane.wait >= Wait::barrier; })) return;
    const Wait operation = warp[0].wait;
    if (std::ranges::any_of(warp, [&](const Lane& lane) { return lane.wait != operation; })) {
      fault("only part of a warp reached a shuffle or an mma");
    }
    if (operation == Wait::mma) multiply_fragments(warp);
    for (unsigned lane = 0; lane < kWarpSize; ++lane) {
      if (operation == Wait::shuffle) warp[lane].received = warp[lane ^ warp[lane].distance].offered;
      warp[lane].wait = Wait::nothing;
    }
  }
}

void run_block(bool backwards) {
  const std::span<Lane> block(all_lanes().data(), blockDim.x);
  const unsigned warps = blockDim.x / kWarpSize;
  while (true) {
    for (Lane& lane : block) lane.wait = Wait::nothing;
    for (unsigned i = 0; i < warps; ++i)
      run_warp(block.subspan((backwards ? warps - 1 - i : i) * kWarpSize, kWarpSize));
    const auto exited = std::ranges::count(block, Wait::exited, &Lane::wait);
    if (exited == blockDim.x) return;
    if (exited != 0) fault("only part of a block reached a barrier");
  }
}

}  // namespace

void fault(const char* cause) {
  std::fprintf(stderr, "emulated GPU: %s, in block (%u, %u), thread %u\n", cause, blockIdx.x, blockIdx.y,
               threadIdx.x);
  std::abort();
}

cudaError_t enqueue_kernel(cudaStream_t stream, dim3 blocks, dim3 threads, std::function<void()> thread) {
  const bool valid = blocks.x > 0 && blocks.y > 0 && blocks.y <= 65535 && blocks.z == 1 && threads.x > 0 &&
                     threads.x <= kMaxThreads && threads.x % kWarpSize == 0 && threads.y * threads.z == 1;
  if (!valid) return cudaErrorInvalidConfiguration;
  return enqueue(stream, [blocks, threads, thread = std::move(thread)] {
    kernel_thread = &thread;
    gridDim = blocks;
    blockDim = threads;
    for (unsigned block = 0; block < blocks.x * blocks.y; ++block) {
      blockIdx = {block % blocks.x, block / blocks.x, 0};
      run_block(block % 2 == 1);
    }
  });
}

}  // namespace troupe::emulator

namespace troupe::kernels::cuda {

void block_barrier() { emulator::wait_for(emulator::Wait::barrier); }

uint32_t shuffle_xor(uint32_t value, int lanes) {
  emulator::Lane& lane = *emulator::running_lane;
  lane.offered = value;
  lane.distance = lanes;
  emulator::wait_for(emulator::Wait::shuffle);
  return lane.received;
}

void mma(float (&c)[4], uint4 a, uint2 b) {
  emulator::Lane& lane = *emulator::running_lane;
  lane.a = {a.x, a.y, a.z, a.w};
  lane.b = {b.x, b.y};
  lane.c = c;
  emulator::wait_for(emulator::Wait::mma);
}

}  // namespace troupe::kernels::cuda
