// The reverse scan along rows, parallel in time.
//
// A thread composes the maps of its pack, the group scans those, and the thread then walks its
// pack from the carry it was handed. When a row is split among blocks, a first launch leaves each
// part's map, and the second composes those that follow its own part before it scans.
#pragma once

#include "cuda/group.cuh"

namespace rlhf::cuda {

// Whether a scan of such steps goes from the first to the last, as only a scan's backward does.
template <class OneStep>
constexpr bool kGoesForwards = std::is_same_v<OneStep, AdjointStep<double>>;

// This block's part of its rows or columns, counted from where the scan ends.
template <bool kForwards>
__device__ __forceinline__ unsigned place_of_part() {
  return kForwards ? gridDim.y - 1 - blockIdx.y : blockIdx.y;
}

// A pack's steps in float64, which is accurate at any decay.
template <Episodes kEpisodes, class OneStep = Step<kEpisodes>>
struct WideSteps {
  OneStep at[kPack];
  unsigned inside;

  __device__ __forceinline__ CarryMap<kEpisodes> map(const Discounts& discounts) const {
    auto own = CarryMap<kEpisodes>::identity();
    RLHF_UNROLL
    for (int k = 0; k < kPack; ++k) {
      const int i = kGoesForwards<OneStep> ? k : kPack - 1 - k;
      if (inside >> i & 1) own = at[i].map(discounts).merge(own);
    }
    return own;
  }

  template <class T>
  __device__ __forceinline__ void walk(const Discounts& discounts, double carry,
                                       T (&advantages)[kPack], T (&returns)[kPack]) const {
    RLHF_UNROLL
    for (int k = 0; k < kPack; ++k) {
      const int i = kGoesForwards<OneStep> ? k : kPack - 1 - k;
      const double advantage = at[i].advantage(carry);
      advantages[i] = static_cast<T>(advantage);
      returns[i] = static_cast<T>(at[i].target(advantage, carry));
      if (inside >> i & 1) carry = at[i].map(discounts)(carry);
    }
  }
};

// `Inputs` fetches a pack on construction, and later decodes it into WideSteps or FloatSteps.
template <class T, class Inputs, int kResident, bool kSummarise>
__global__ void RLHF_ROW_BOUNDS(T, kResident) scan_rows_kernel(
    const __grid_constant__ ScanArgs args, int lanes, CarryMap<Inputs::kEpisodes>* summaries) {
  using Map = CarryMap<Inputs::kEpisodes>;
  const Group group(lanes);
  const Piece piece = group.piece(args.rows, blockIdx.x);
  // A scan that goes forwards numbers its tokens in a mirror: -1, -2, ...
  constexpr bool kForwards = Inputs::kForwards;
  const Span span = kForwards ? Span{-piece.span.end, -piece.span.begin} : piece.span;
  const unsigned place = place_of_part<kForwards>();

  // Tiles count from the span's first pack, and are taken from the last.
  const int width = lanes * kPack;
  const int64_t origin = span.begin & -kPack;
  int64_t tile = origin + ((span.end - origin - 1) & -width);
  const auto pack_at = [&](int64_t start) {
    const int64_t first = start + group.lane * kPack;
    return Pack(piece.row, kForwards ? -first - kPack : first, piece.span,
                kForwards ? width : -width);
  };
  Pack next = pack_at(tile);
  Inputs inputs(args, next);

  const Discounts discounts = args.discounts(piece.row);
  Map later = Map::identity();
  double carry = 0;
  if constexpr (!kSummarise) {
    carry = args.last_carry(piece.row);
    if (gridDim.y > 1) {
      const unsigned part = place + 1 + group.lane;
      const Map own = part < gridDim.y ? summaries[piece.row * gridDim.y + part] : Map::identity();
      carry = group.reduce(own)(carry);
    }
  }

  // Packed rows of one warp differ in length, and all must stay for the shuffles.
  for (int turn = 0; __any_sync(kWholeWarp, tile >= origin); tile -= width, turn ^= 1) {
    const Pack pack = next;
    const auto steps = inputs.decode(args, discounts, pack.inside);
    next = pack_at(tile - width);
    if (tile > origin) inputs = Inputs(args, next);

    if constexpr (kSummarise) {
      later = group.reduce(steps.map(discounts)).merge(later);
    } else {
      const double entering = group.scan_from_end(steps.map(discounts), carry, turn);
      Vector<T, kPack> advantages, returns;
      steps.walk(discounts, entering, advantages.at, returns.at);
      if (args.advantages) store(args.advantages.as<T>(), pack, advantages);
      store(args.returns.as<T>(), pack, returns);
    }
  }
  if (kSummarise && group.lane == 0) summaries[piece.row * gridDim.y + place] = later;
}

template <class T, class Inputs, int kResident>
void scan_rows(const ScanArgs& args, Context& context) {
  using Map = CarryMap<Inputs::kEpisodes>;
  const Plan plan = plan_rows(args.rows, wave(context, kResident));
  Map* summaries = nullptr;
  if (plan.parts > 1) {
    summaries = context.scratch<Map>(args.rows.count * plan.parts);
    launch(scan_rows_kernel<T, Inputs, kResident, true>, plan, context, args, plan.lanes,
           summaries);
  }
  launch(scan_rows_kernel<T, Inputs, kResident, false>, plan, context, args, plan.lanes, summaries);
}

}  // namespace rlhf::cuda
