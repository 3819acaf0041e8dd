#include "cuda/ops.h"
#include "cuda/scan.cuh"

namespace rlhf::cuda {
namespace {

// With kInFloats, only the carry between packs is in float64.
template <class T, bool kInFloats>
class ResponseInputs {
 public:
  static constexpr Episodes kEpisodes = Episodes::kOnePerRow;
  static constexpr bool kForwards = false;

  __device__ __forceinline__ ResponseInputs(const ScanArgs& args, const Pack& pack)
      : rewards_(args.rewards, pack), values_(args.values, pack), mask_(args.mask, pack) {}

  __device__ __forceinline__ auto decode(const ScanArgs& args, const Discounts& discounts,
                                         unsigned inside) {
    T rewards[kPack], values[kPack];
    rewards_.decode(args.rewards, rewards);
    values_.decode(args.values, values);
    const unsigned keep = mask_.kept(args.mask, inside);
    if constexpr (kInFloats) {
      return FloatSteps<kPack>(rewards, values, keep, discounts);
    } else {
      // A token outside the span is not kept, which already makes it the identity.
      WideSteps<kEpisodes> steps{{}, ~0u};
      RLHF_UNROLL
      for (int i = 0; i < kPack; ++i) {
        steps.at[i] = Step<kEpisodes>::of(rewards[i], values[i], keep >> i & 1);
      }
      return steps;
    }
  }

 private:
  Fetched<T> rewards_, values_;
  Fetched<Flag> mask_;
};

}  // namespace

void gae(const ScanArgs& args, Context& context) {
  if (args.compute == Dtype::kFloat32 && !args.lams && args.discounts(0).suit_float32()) {
    return scan_rows<float, ResponseInputs<float, true>, resident::kGae>(args, context);
  }
  with_compute_type(args.compute, [&](auto zero) {
    using T = decltype(zero);
    scan_rows<T, ResponseInputs<T, false>, resident::kGaeInFloat64>(args, context);
  });
}

}  // namespace rlhf::cuda
