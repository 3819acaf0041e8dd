#include "cuda/ops.h"
#include "cuda/scan.cuh"

namespace rlhf::cuda {
namespace {

using Map = CarryMap<Episodes::kMany>;

template <class T, int kCount>
class RolloutInputs {
 public:
  static constexpr Episodes kEpisodes = Episodes::kMany;

  // `where` is a Pack or a Stretch.
  template <class Where>
  __device__ __forceinline__ RolloutInputs(const ScanArgs& args, const Where& where)
      : rewards_(args.rewards, where),
        values_(args.values, where),
        next_values_(args.next_values, where),
        terminated_(args.terminated, where),
        truncated_(args.truncated, where) {}

  __device__ __forceinline__ auto decode(const ScanArgs& args, const Discounts& discounts,
                                         unsigned inside) {
    WideSteps<kEpisodes> steps{{}, inside};
    decode(args, discounts, steps.at);
    return steps;
  }

  __device__ __forceinline__ void decode(const ScanArgs& args, const Discounts& discounts,
                                         Step<kEpisodes> (&steps)[kCount]) {
    T rewards[kCount], values[kCount], next_values[kCount];
    rewards_.decode(args.rewards, rewards);
    values_.decode(args.values, values);
    next_values_.decode(args.next_values, next_values);
    const unsigned terminated = terminated_.flags(args.terminated);
    const unsigned truncated = truncated_.flags(args.truncated);
    RLHF_UNROLL
    for (int i = 0; i < kCount; ++i) {
      steps[i] = Step<kEpisodes>::of(rewards[i], values[i], next_values[i], terminated >> i & 1,
                                     truncated >> i & 1, discounts);
    }
  }

 private:
  Fetched<T, kCount> rewards_, values_, next_values_;
  Fetched<Flag, kCount> terminated_, truncated_;
};

// Time-major: a thread to a column, so a warp's loads at one step are adjacent. Split columns
// take two launches, as split rows do.
template <class T, bool kSummarise>
__global__ void RLHF_COLUMN_BOUNDS(T) scan_columns_kernel(const __grid_constant__ ScanArgs args,
                                                          Map* summaries) {
  const Column column(args.rows);
  if (!column.live()) return;
  const Discounts discounts = args.discounts(column.sequence);
  Map later = Map::identity();
  if constexpr (!kSummarise) {
    later.offset = args.last_carry(column.sequence);
    for (unsigned part = gridDim.y - 1; part > blockIdx.y; --part) {
      later = summaries[column.summary(part)].merge(later);
    }
  }
  column.for_each_stretch([&](const Stretch& stretch) {
    Step<Episodes::kMany> steps[kStepsAhead];
    RolloutInputs<T, kStepsAhead>(args, stretch).decode(args, discounts, steps);
    RLHF_UNROLL
    for (int i = 0; i < kStepsAhead; ++i) {
      if (i >= stretch.count) break;
      if constexpr (!kSummarise) {
        const double advantage = steps[i].advantage(later.offset);
        args.advantages.as<T>()[stretch.at(i)] = static_cast<T>(advantage);
        args.returns.as<T>()[stretch.at(i)] = static_cast<T>(steps[i].target(advantage));
      }
      later = steps[i].map(discounts).merge(later);
    }
  });
  if constexpr (kSummarise) summaries[column.summary(blockIdx.y)] = later;
}

template <class T>
void scan_columns(const ScanArgs& args, Context& context) {
  const Plan plan = plan_columns(args.rows, wave(context, resident::kColumns));
  Map* summaries = nullptr;
  if (plan.parts > 1) {
    summaries = context.scratch<Map>(args.rows.count * args.rows.columns * plan.parts);
    launch(scan_columns_kernel<T, true>, plan, context, args, summaries);
  }
  launch(scan_columns_kernel<T, false>, plan, context, args, summaries);
}

}  // namespace

void rollout_gae(const ScanArgs& args, Context& context) {
  with_compute_type(args.compute, [&](auto zero) {
    using T = decltype(zero);
    if (args.rows.columns > 1) return scan_columns<T>(args, context);
    scan_rows<T, RolloutInputs<T, kPack>, resident::kRolloutRows>(args, context);
  });
}

}  // namespace rlhf::cuda
