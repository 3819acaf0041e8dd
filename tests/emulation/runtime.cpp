// Runs a kernel on the host, a block at a time, with a fiber for each CUDA thread.
//
// The schedule is as unkind as a device's may be: blocks come in a shuffled order, and one warp
// runs all the way to its next barrier before another starts.
//
// This file is never instrumented, and between switches it calls nothing that a sanitizer
// intercepts, so a report is always about a kernel.
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdio>
#include <mutex>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "fiber.h"

extern "C" {
__attribute__((weak)) void __asan_poison_memory_region(const void* address, size_t bytes);
__attribute__((weak)) void __asan_unpoison_memory_region(const void* address, size_t bytes);
}

constexpr size_t kMostSharedBytes = 48 << 10;

dim3 threadIdx, blockIdx, blockDim, gridDim;
alignas(16) double rlhf_shared[kMostSharedBytes / sizeof(double)];

namespace emulation {
namespace {

constexpr unsigned kWarp = 32;
constexpr unsigned kMostThreads = 1024;
constexpr size_t kMostParameterBytes = 4096;
constexpr size_t kCanaryBytes = 1024;
constexpr uint64_t kPoison = ~uint64_t{0};  // NaN in every floating-point type.

struct Thread {
  Fiber fiber;
  bool in_kernel = true;  // If so at the start of a block, it is new or was abandoned.
  // The shuffle or barrier it waits at.
  Site site;
  Exchange kind;
  unsigned mask;
  uint32_t value;
  unsigned source;
  uint32_t result;
};

struct Block {
  unsigned ready[kMostThreads];
  unsigned ready_count;
  unsigned shuffling[kMostThreads / kWarp];  // Per warp, a bit for each lane that waits.
  unsigned at_barrier;
  unsigned barriers_passed;
  bool votes;
  Site barrier_site;
};

Thread threads[kMostThreads];
Block block;
Fiber scheduler;
void (*kernel)(void*);
void* kernel_state;
char block_start, block_end, barrier_points[2];  // Only their addresses matter.

std::mutex mutex;
std::minstd_rand generator;
int multiprocessors = 4;
bool skip_kernels = false;
char fault[512];
std::string launches;

Thread& current() { return threads[threadIdx.x]; }
void yield() { current().fiber.switch_to(scheduler); }

bool same(Site a, Site b) { return a.line == b.line && a.file == b.file; }

void report(const char* problem, Site site) {
  snprintf(fault, sizeof(fault), "%s, at %s:%d in block (%u, %u)", problem, site.file, site.line,
           blockIdx.x, blockIdx.y);
}

// Ends the launch from inside a kernel.
[[noreturn]] void trap(const char* problem, Site site) {
  report(problem, site);
  yield();
  __builtin_unreachable();
}

void run_thread() {
  for (;;) {
    acquire(&block_start);
    kernel(kernel_state);
    release(&block_end);
    current().in_kernel = false;
    yield();
  }
}

// `ready` is a stack, so lanes that a shuffle wakes go before any other warp.
void make_all_ready() {
  const unsigned warps = (blockDim.x + kWarp - 1) / kWarp;
  const unsigned first = generator() % warps;
  const unsigned step = generator() % 2 ? 1 : warps - 1;
  const unsigned scramble = generator() % kWarp;
  for (unsigned i = 0; i < warps * kWarp; ++i) {
    const unsigned index = (first + i / kWarp * step) % warps * kWarp + (i % kWarp ^ scramble);
    if (index < blockDim.x) block.ready[block.ready_count++] = index;
  }
}

void run_block(size_t shared_bytes) {
  volatile uint64_t* shared = reinterpret_cast<uint64_t*>(rlhf_shared);
  const size_t used = (shared_bytes + 7) / 8;
  const size_t watched = std::min(shared_bytes + kCanaryBytes, kMostSharedBytes) / 8;
  for (size_t i = 0; i < watched; ++i) shared[i] = kPoison;

  block.ready_count = block.at_barrier = 0;
  block.votes = false;
  for (unsigned i = 0; i < blockDim.x; ++i) {
    if (threads[i].in_kernel) threads[i].fiber.restart(run_thread);
    threads[i].in_kernel = true;
    block.shuffling[i / kWarp] = 0;
  }
  make_all_ready();
  release(&block_start);
  while (block.ready_count > 0 && !fault[0]) {
    threadIdx.x = block.ready[--block.ready_count];
    scheduler.switch_to(current().fiber);
  }
  acquire(&block_end);

  for (unsigned i = 0; i < blockDim.x && !fault[0]; ++i) {
    if (!threads[i].in_kernel) continue;
    const bool shuffling = block.shuffling[i / kWarp] >> i % kWarp & 1;
    report(shuffling ? "a shuffle that some of its threads never reach"
                     : "a barrier that some of its threads never reach",
           threads[i].site);
  }
  for (size_t i = used; i < watched && !fault[0]; ++i) {
    if (shared[i] != kPoison) report("a write past the end of shared memory", {});
  }
}

const char* refusal(const cudaLaunchConfig_t& config, size_t parameter_bytes) {
  const dim3 grid = config.gridDim, size = config.blockDim;
  if (grid.x < 1 || grid.x > INT32_MAX || grid.y < 1 || grid.y > 65535) return "invalid grid size";
  if (size.x < 1 || size.x > kMostThreads) return "invalid block size";
  if (grid.z != 1 || size.y != 1 || size.z != 1) return "only 2-d grids of 1-d blocks are emulated";
  if (config.dynamicSmemBytes > kMostSharedBytes) return "too much shared memory";
  if (parameter_bytes > kMostParameterBytes) return "too many bytes of parameters";
  if (config.stream != kCurrentStream) return "a launch on the wrong stream";
  return nullptr;
}

}  // namespace

const cudaStream_t kCurrentStream = reinterpret_cast<cudaStream_t>(&scheduler);

cudaError_t launch(const cudaLaunchConfig_t& config, size_t parameter_bytes, void (*thread)(void*),
                   void* state) {
  const std::lock_guard lock(mutex);
  const char* refused = refusal(config, parameter_bytes);
  snprintf(fault, sizeof(fault), "%s", refused ? refused : "");
  if (refused) return cudaErrorLaunchFailure;

  gridDim = config.gridDim;
  blockDim = config.blockDim;
  threadIdx = {0, 0, 0};
  kernel = thread;
  kernel_state = state;
  launches += std::to_string(gridDim.x) + " " + std::to_string(gridDim.y) + " " +
              std::to_string(blockDim.x) + "\n";
  if (skip_kernels) return cudaSuccess;
  if (__asan_poison_memory_region) {
    __asan_poison_memory_region(rlhf_shared, kMostSharedBytes);
    __asan_unpoison_memory_region(rlhf_shared, config.dynamicSmemBytes);
  }

  std::vector<uint64_t> order(uint64_t{gridDim.x} * gridDim.y);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), generator);
  scheduler.adopt_caller();
  for (const uint64_t index : order) {
    blockIdx = dim3(index % gridDim.x, index / gridDim.x, 0);
    run_block(config.dynamicSmemBytes);
    if (fault[0]) return cudaErrorLaunchFailure;
  }
  return cudaSuccess;
}

uint32_t exchange(Exchange kind, unsigned mask, uint32_t value, int operand, int width, Site site) {
  const unsigned lane = threadIdx.x % kWarp;
  const unsigned first = threadIdx.x - lane;
  if (!(mask >> lane & 1)) trap("a shuffle whose mask leaves out the caller", site);
  if (width < 1 || width > 32 || (width & (width - 1))) trap("an invalid shuffle width", site);

  Thread& self = current();
  const unsigned position = lane % width;
  self.site = site;
  self.kind = kind;
  self.mask = mask;
  self.value = value;
  self.source = kind == Exchange::kIndexed             ? lane - position + operand % width
                : position + operand < unsigned(width) ? lane + operand
                                                       : lane;
  if (!(mask >> self.source & 1)) trap("a shuffle from a lane outside its mask", site);

  unsigned& waiting = block.shuffling[first / kWarp];
  waiting |= 1u << lane;
  if ((waiting & mask) == mask) {
    waiting &= ~mask;
    uint32_t any = 0;
    for (unsigned i = 0; i < kWarp; ++i) any |= mask >> i & 1 ? threads[first + i].value : 0;
    for (unsigned i = 0; i < kWarp; ++i) {
      if (!(mask >> i & 1)) continue;
      Thread& other = threads[first + i];
      if (other.mask != mask || other.kind != kind || !same(other.site, site)) {
        trap("a shuffle that some of its threads never reach", site);
      }
      other.result = kind == Exchange::kAny ? any : threads[first + other.source].value;
      block.ready[block.ready_count++] = first + i;
    }
  }
  yield();
  return self.result;
}

bool barrier(bool vote, Site site) {
  if (block.at_barrier > 0 && !same(block.barrier_site, site)) {
    trap("a barrier that some of its threads never reach", site);
  }
  Thread& self = current();
  block.barrier_site = self.site = site;
  block.votes |= vote;
  // Two points, or a fast thread's next barrier would order it before a slow one leaving this.
  char* point = &barrier_points[block.barriers_passed % 2];
  release(point);
  if (++block.at_barrier == blockDim.x) {
    for (unsigned i = 0; i < blockDim.x; ++i) threads[i].result = block.votes;
    block.at_barrier = 0;
    block.votes = false;
    ++block.barriers_passed;
    make_all_ready();
  }
  yield();
  acquire(point);
  return self.result;
}

}  // namespace emulation

const char* cudaGetErrorString(cudaError_t) { return emulation::fault; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = emulation::multiprocessors;
  return cudaSuccess;
}

extern "C" {

// Kernels are built with -fsanitize=alignment, which checks every typed access and calls this.
void __ubsan_handle_type_mismatch_v1(const emulation::Site* where, void*) {
  emulation::trap("misaligned address", *where);
}

#pragma GCC visibility push(default)

void emulation_configure(int multiprocessors, bool skip_kernels) {
  emulation::multiprocessors = multiprocessors;
  emulation::skip_kernels = skip_kernels;
  emulation::generator.seed();
  emulation::launches.clear();
}

// A line for each launch since emulation_configure: gridDim.x, gridDim.y and blockDim.x.
const char* emulation_launches() { return emulation::launches.c_str(); }

#pragma GCC visibility pop
}
