// Scans over buffers of many episodes, whose time may be any axis.
//
// Their `Inputs<T, kCount>` fetches kCount steps on construction, from a Pack or a Stretch, and
// `decode` then fills an array of its `OneStep`.
#pragma once

#include "cuda/scan.cuh"

namespace rlhf::cuda {

// Such inputs, as the scan along rows takes them.
template <class Inputs>
struct AlongRows : Inputs {
  static constexpr Episodes kEpisodes = Episodes::kMany;
  static constexpr bool kForwards = kGoesForwards<typename Inputs::OneStep>;

  __device__ __forceinline__ AlongRows(const ScanArgs& args, const Pack& pack)
      : Inputs(args, pack) {}

  __device__ __forceinline__ auto decode(const ScanArgs& args, const Discounts& discounts,
                                         unsigned inside) {
    WideSteps<kEpisodes, typename Inputs::OneStep> steps{{}, inside};
    Inputs::decode(args, discounts, steps.at);
    return steps;
  }
};

// Time-major: a thread to a column, so a warp's loads at one step are adjacent. Split columns
// take two launches, as split rows do.
template <class T, class Inputs, int kResident, bool kSummarise>
__global__ void RLHF_COLUMN_BOUNDS(T, kResident) scan_columns_kernel(
    const __grid_constant__ ScanArgs args, CarryMap<Episodes::kMany>* summaries) {
  constexpr bool kForwards = kGoesForwards<typename Inputs::OneStep>;
  const Column column(args.rows);
  const unsigned place = place_of_part<kForwards>();
  if (!column.live()) return;
  const Discounts discounts = args.discounts(column.sequence);
  auto later = CarryMap<Episodes::kMany>::identity();
  if constexpr (!kSummarise) {
    later.offset = args.last_carry(column.sequence);
    for (unsigned part = gridDim.y - 1; part > place; --part) {
      later = summaries[column.summary(part)].merge(later);
    }
  }
  column.for_each_stretch<kForwards>([&](const Stretch& stretch) {
    typename Inputs::OneStep steps[kStepsAhead];
    Inputs(args, stretch).decode(args, discounts, steps);
    RLHF_UNROLL
    for (int i = 0; i < kStepsAhead; ++i) {
      if (i >= stretch.count) break;
      if constexpr (!kSummarise) {
        const double advantage = steps[i].advantage(later.offset);
        if (args.advantages) args.advantages.as<T>()[stretch.at(i)] = static_cast<T>(advantage);
        args.returns.as<T>()[stretch.at(i)] =
            static_cast<T>(steps[i].target(advantage, later.offset));
      }
      later = steps[i].map(discounts).merge(later);
    }
  });
  if constexpr (kSummarise) summaries[column.summary(place)] = later;
}

template <class T, class Inputs, int kResident>
void scan_columns(const ScanArgs& args, Context& context) {
  using Map = CarryMap<Episodes::kMany>;
  const Plan plan = plan_columns(args.rows, wave(context, kResident));
  Map* summaries = nullptr;
  if (plan.parts > 1) {
    summaries = context.scratch<Map>(args.rows.count * args.rows.columns * plan.parts);
    launch(scan_columns_kernel<T, Inputs, kResident, true>, plan, context, args, summaries);
  }
  launch(scan_columns_kernel<T, Inputs, kResident, false>, plan, context, args, summaries);
}

template <template <class, int> class Inputs, int kRowsResident, int kColumnsResident>
void scan_episodes(const ScanArgs& args, Context& context) {
  with_compute_type(args.compute, [&](auto zero) {
    using T = decltype(zero);
    if (args.rows.columns > 1) {
      return scan_columns<T, Inputs<T, kStepsAhead>, kColumnsResident>(args, context);
    }
    scan_rows<T, AlongRows<Inputs<T, kPack>>, kRowsResident>(args, context);
  });
}

}  // namespace rlhf::cuda
