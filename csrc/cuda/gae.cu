#include "cuda/ops.h"
#include "cuda/scan.cuh"

namespace rlhf::cuda {
namespace {

template <class T>
class ResponseInputs {
 public:
  static constexpr Episodes kEpisodes = Episodes::kOnePerRow;

  __device__ __forceinline__ ResponseInputs(const ScanArgs& args, const Pack& pack)
      : rewards_(args.rewards, pack), values_(args.values, pack), mask_(args.mask, pack) {}

  __device__ __forceinline__ void decode(const ScanArgs& args, const Discounts&, unsigned inside,
                                         Step<kEpisodes> (&steps)[kPack]) {
    T rewards[kPack], values[kPack];
    rewards_.decode(args.rewards, rewards);
    values_.decode(args.values, values);
    const unsigned keep = mask_.kept(args.mask, inside);
    RLHF_UNROLL
    for (int i = 0; i < kPack; ++i) {
      steps[i] = Step<kEpisodes>::of(rewards[i], values[i], keep >> i & 1);
    }
  }

 private:
  Fetched<T> rewards_, values_;
  Fetched<Flag> mask_;
};

}  // namespace

void gae(const ScanArgs& args, Context& context) {
  with_compute_type(args.compute, [&](auto zero) {
    using T = decltype(zero);
    scan_rows<T, ResponseInputs<T>>(args, context);
  });
}

}  // namespace rlhf::cuda
