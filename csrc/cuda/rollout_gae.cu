#include "cuda/episodes.cuh"
#include "cuda/ops.h"

namespace rlhf::cuda {
namespace {

template <class T, int kCount>
class RolloutInputs {
 public:
  using OneStep = Step<Episodes::kMany>;

  template <class Where>
  __device__ __forceinline__ RolloutInputs(const ScanArgs& args, const Where& where)
      : rewards_(args.rewards, where),
        values_(args.values, where),
        next_values_(args.next_values, where),
        terminated_(args.terminated, where),
        truncated_(args.truncated, where) {}

  __device__ __forceinline__ void decode(const ScanArgs& args, const Discounts& discounts,
                                         OneStep (&steps)[kCount]) {
    T rewards[kCount], values[kCount], next_values[kCount];
    rewards_.decode(args.rewards, rewards);
    values_.decode(args.values, values);
    next_values_.decode(args.next_values, next_values);
    const unsigned terminated = terminated_.flags(args.terminated);
    const unsigned truncated = truncated_.flags(args.truncated);
    RLHF_UNROLL
    for (int i = 0; i < kCount; ++i) {
      steps[i] = OneStep::of(rewards[i], values[i], next_values[i], terminated >> i & 1,
                             truncated >> i & 1, discounts);
    }
  }

 private:
  Fetched<T, kCount> rewards_, values_, next_values_;
  Fetched<Flag, kCount> terminated_, truncated_;
};

}  // namespace

void rollout_gae(const ScanArgs& args, Context& context) {
  scan_episodes<RolloutInputs, resident::kRolloutRows, resident::kColumns>(args, context);
}

}  // namespace rlhf::cuda
