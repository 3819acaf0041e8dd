// Which threads get which tokens. Every tuning decision is here, and none is in a kernel.
//
// A plan depends on the shape and the card alone, so a call repeats its bits.
#pragma once

#include "common/rows.h"

namespace rlhf::cuda {

constexpr int kWarp = 32;
constexpr int kPack = 4;  // Tokens a thread handles at once: 128 bits of float32.
constexpr int kMostThreads = 256;
constexpr int kTile = kMostThreads * kPack;
constexpr int kSmallBlock = 128;  // For groups of up to a warp, and for columns.
constexpr int kStepsAhead = 8;    // Loads a column's thread has in flight per input.
constexpr int kTilesAhead = 2;    // How far ahead of its loads a group prefetches into L2.
constexpr int kBatchesAhead = 1;  // The same for logits, in batches.
// Chunks of logits that a thread loads at once from each input. The arithmetic of a soft cap or
// a logarithm needs the registers, and hides the loads anyway.
template <class Formula, bool kCapped>
constexpr int kChunksAtOnce = kCapped || Formula::kTakesLogarithms ? 1 : 4 / Formula::kInputs;

constexpr int kDrawnChunks = 4;  // The same for sample_tokens.
constexpr int kBinBytes = 128;   // A thread's bins in the search for top-k's or top-p's edge.

// Blocks of each kernel that a multiprocessor holds at once. That sets a thread's registers: 64 at
// four blocks, 80 at three and 128 at two. Each is the most at which the kernel does not spill.
namespace resident {
constexpr int kGae = 3;
constexpr int kGaeInFloat64 = 2;
constexpr int kRolloutRows = 2;
constexpr int kTraceRows = 1;
constexpr int kLinearRows = 3;
constexpr int kAdjointRows = 2;
constexpr int kAdjointColumns = 2;
constexpr int kColumns = 4;
constexpr int kTraceColumns = 2;
constexpr int kWhiten = 4;
constexpr int kKlRewards = 4;
constexpr int kLossBackward = 4;
constexpr int kNamedRows = 4;
constexpr int kSampling = 2;
constexpr int kDecodeAttention = 2;
template <class Formula>
constexpr int kLogits = Formula::kInputs == 1 ? 3 : 2;
template <class Formula>
constexpr int kLoss = Formula::kStats > 0 ? 3 : 4;

// What a kernel along rows that computes in T is compiled for. float64 is for checking results,
// and gets all the registers it wants. Compute capability 12 needs more for the same code.
template <class T, int kBlocks>
#if __CUDA_ARCH__ >= 1200
constexpr int kCompiled = sizeof(T) == 8 ? 1 : 2;
#else
constexpr int kCompiled = sizeof(T) == 8 ? 1 : kBlocks;
#endif
}  // namespace resident

// Splitting time costs a second launch, worth about this many tiles of walking.
constexpr int64_t kSplitAboveTiles = 4;
constexpr int64_t kSplitAboveSteps = 8 * kStepsAhead;
// Split columns are read twice, which pays once the card has room for this many times the blocks.
constexpr int kSplitColumnsFrom = 4;
// A group that walks this many tiles hides each load behind the tile before, and spreads the cost
// of its start and its barriers. Groups shrink to get there while this many waves are left.
constexpr int kTilesToWalk = 4;
constexpr int kWavesToKeep = 4;

// A group of `lanes` threads takes one of the `parts` of a row:
//
//   short rows         1 to 32 lanes, many groups to a block, no barrier
//   long rows          a block to a row, walking it tile by tile; a smaller one if rows are many
//   few very long rows `parts` blocks to a row
//
// In a time-major buffer a thread takes one of the `parts` of a column.
struct Plan {
  int lanes;
  int threads;
  int64_t blocks;        // gridDim.x
  int parts;             // gridDim.y
  int shared_bytes = 0;  // Beyond the slots of Group.
};

// `wave` is how many blocks of full size the card runs at once. By default one block can merge a
// row's parts afterwards, a part to a thread.
inline Plan plan_rows(const Rows& rows, int64_t wave, int64_t most_parts = kMostThreads) {
  // Packs are aligned in the output, so a row may start in the middle of one.
  const bool straddles = rows.offsets || (rows.count > 1 && rows.length % kPack != 0);
  const int64_t packs = ceil_div(rows.length + (straddles ? kPack - 1 : 0), kPack);
  // Only the mean length of packed rows is known; a warp bounds the cost of an outlier.
  int lanes = rows.offsets ? kWarp : 1;
  while (lanes < packs && lanes < kMostThreads) lanes *= 2;
  while (lanes > kWarp && packs < kTilesToWalk * lanes &&
         rows.count * (lanes / 2) >= kWavesToKeep * wave * kMostThreads) {
    lanes /= 2;
  }
  const int threads = lanes > kWarp ? lanes : kSmallBlock;

  const int64_t tiles = ceil_div(rows.length, kTile);
  const int64_t wanted = wave / greater(rows.count, 1);
  const int parts = tiles > kSplitAboveTiles ? bounded(wanted, 1, lesser(tiles, most_parts)) : 1;
  return {lanes, threads, greater(ceil_div(rows.count, threads / lanes), 1), parts};
}

// Rows that all go into one sum. Blocks stride over them, which keeps the partial sums few, and a
// single block that can finish the job saves the second launch.
inline Plan plan_sum(const Rows& rows, int64_t wave) {
  const int64_t most_blocks = 2 * wave;
  Plan plan = plan_rows(rows, wave, most_blocks);
  const bool small = plan.blocks * ceil_div(rows.length, kTile) <= kSplitAboveTiles;
  plan.blocks = small ? 1 : lesser(plan.blocks, most_blocks);
  return plan;
}

// Moments are merged by striding over them, so a row may have more parts than a block has lanes.
inline Plan plan_moments(const Rows& rows, int64_t wave) { return plan_rows(rows, wave, wave); }

// Rows with nothing to merge: a tile to a block, however many that makes.
inline Plan plan_map(const Rows& rows, int64_t wave) {
  constexpr int64_t kGridHeight = 65535;
  Plan plan = plan_rows(rows, wave);
  if (plan.blocks < wave) {
    plan.parts = bounded(ceil_div(rows.length, kTile), 1, kGridHeight);
  }
  return plan;
}

inline Plan plan_columns(const Rows& rows, int64_t wave) {
  const int64_t blocks = ceil_div(rows.count * rows.columns, kSmallBlock);
  // A thread merges up to `parts` summaries and walks length / parts steps, twice.
  const int64_t balanced = sqrt(2.0 * rows.length);
  const int64_t wanted = blocks * kSplitColumnsFrom > wave ? 1 : wave / blocks;
  const int parts = rows.length > kSplitAboveSteps ? bounded(wanted, 1, balanced) : 1;
  return {1, kSmallBlock, blocks, parts};
}

// A warp for each of `count` rows.
inline Plan plan_warps(int64_t count) {
  return {kWarp, kSmallBlock, ceil_div(count, kSmallBlock / kWarp), 1};
}

// One block of full size for each of `count` rows.
inline Plan plan_blocks(int64_t count) { return {kMostThreads, kMostThreads, count, 1}; }

// In how many parts decode_attention takes up to `keys` keys, where each part has `blocks` blocks.
// More parts fill the card, and each costs a write and a read of its queries' sums.
inline int parts_of_keys(int64_t keys, int64_t blocks, int64_t wave) {
  constexpr int64_t kFewestKeys = 64, kMostParts = 32;
  return bounded(wave / blocks, 1, bounded(keys / kFewestKeys, 1, kMostParts));
}

// The check of cu_seqlens. Every block that finds a fault overwrites all outputs, so they are few.
inline Plan plan_offsets(const Rows& rows) {
  constexpr int64_t kMostBlocks = 32, kOffsetsPerBlock = 4 * kMostThreads;
  return plan_blocks(lesser(ceil_div(rows.count + 1, kOffsetsPerBlock), kMostBlocks));
}

}  // namespace rlhf::cuda
