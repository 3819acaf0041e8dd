// The reverse scan along rows, parallel in time.
//
// A thread composes the maps of its pack, the group scans those, and the thread then walks its
// pack from the carry it was handed. When a row is split among blocks, a first launch leaves each
// part's map, and the second composes those that follow its own part before it scans.
#pragma once

#include "cuda/group.cuh"

namespace rlhf::cuda {

template <class Inputs>
constexpr int kScanBlocks =
    Inputs::kEpisodes == Episodes::kOnePerRow ? kBlocksAt80Registers : kBlocksAt128Registers;

// `Inputs` fetches a pack on construction, and later decodes it into steps.
template <class T, class Inputs, bool kSummarise>
__global__ void RLHF_ROW_BOUNDS(T, kScanBlocks<Inputs>) scan_rows_kernel(
    const __grid_constant__ ScanArgs args, int lanes, CarryMap<Inputs::kEpisodes>* summaries) {
  using Map = CarryMap<Inputs::kEpisodes>;
  const Group group(lanes);
  const Piece piece = group.piece(args.rows, blockIdx.x);
  const Span span = piece.span;

  // Tiles count from the span's first pack, and are taken from the last.
  const int64_t width = lanes * kPack;
  const int64_t origin = span.begin & -kPack;
  int64_t tile = origin + ((span.end - origin - 1) & -width);
  const auto pack_at = [&](int64_t start) {
    return Pack(piece.row, start + group.lane * kPack, span);
  };
  Inputs inputs(args, pack_at(tile));

  const Discounts discounts = args.discounts(piece.row);
  Map later = Map::identity();
  if constexpr (!kSummarise) {
    later.offset = args.last_carry(piece.row);
    if (gridDim.y > 1) {
      const unsigned part = blockIdx.y + 1 + group.lane;
      const Map own = part < gridDim.y ? summaries[piece.row * gridDim.y + part] : Map::identity();
      later = group.reduce(own).merge(later);
    }
  }

  // Packed rows of one warp differ in length, and all must stay for the shuffles.
  for (int turn = 0; __any_sync(kWholeWarp, tile >= origin); tile -= width, turn ^= 1) {
    const Pack pack = pack_at(tile);
    Step<Inputs::kEpisodes> steps[kPack];
    inputs.decode(args, discounts, pack.inside, steps);
    if (tile > origin) inputs = Inputs(args, pack_at(tile - width));

    Map own = Map::identity();
    RLHF_UNROLL
    for (int i = kPack - 1; i >= 0; --i) {
      if (pack.has(i)) own = steps[i].map(discounts).merge(own);
    }
    const Map after = group.scan_from_end(own, later, turn);

    if constexpr (!kSummarise) {
      double carry = after.offset;
      Vector<T, kPack> advantages, returns;
      RLHF_UNROLL
      for (int i = kPack - 1; i >= 0; --i) {
        const double advantage = steps[i].advantage(carry);
        advantages.at[i] = static_cast<T>(advantage);
        returns.at[i] = static_cast<T>(steps[i].target(advantage));
        if (pack.has(i)) carry = steps[i].map(discounts)(carry);
      }
      if (args.advantages) store(args.advantages.as<T>(), pack, advantages);
      store(args.returns.as<T>(), pack, returns);
    }
  }
  if (kSummarise && group.lane == 0) summaries[piece.row * gridDim.y + blockIdx.y] = later;
}

template <class T, class Inputs>
void scan_rows(const ScanArgs& args, Context& context) {
  using Map = CarryMap<Inputs::kEpisodes>;
  const Plan plan = plan_rows(args.rows, wave(context, kScanBlocks<Inputs>));
  Map* summaries = nullptr;
  if (plan.parts > 1) {
    summaries = context.scratch<Map>(args.rows.count * plan.parts);
    launch(scan_rows_kernel<T, Inputs, true>, plan, context, args, plan.lanes, summaries);
  }
  launch(scan_rows_kernel<T, Inputs, false>, plan, context, args, plan.lanes, summaries);
}

}  // namespace rlhf::cuda
