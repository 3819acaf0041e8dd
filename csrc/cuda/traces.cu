// vtrace, reverse_scan, and its backward.
#include "cuda/episodes.cuh"
#include "cuda/ops.h"

namespace rlhf::cuda {
namespace {

template <class T, int kCount>
class LinearInputs {
 public:
  using OneStep = LinearStep<double>;

  template <class Where>
  __device__ __forceinline__ LinearInputs(const ScanArgs& args, const Where& where)
      : terms_(args.rewards, where), factors_(args.step_gammas, where) {}

  __device__ __forceinline__ void decode(const ScanArgs& args, const Discounts&,
                                         OneStep (&steps)[kCount]) {
    T terms[kCount], factors[kCount];
    terms_.decode(args.rewards, terms);
    factors_.decode(args.step_gammas, factors);
    RLHF_UNROLL
    for (int i = 0; i < kCount; ++i) steps[i] = OneStep::of(terms[i], factors[i]);
  }

 private:
  Fetched<T, kCount> terms_, factors_;
};

// Those of the steps that have a next one.
__device__ __forceinline__ Pack followed(const Rows& rows, Pack pack) {
  pack.inside &= ~(~0u << bounded(rows.span(pack.row).end - 1 - pack.first, 0, kPack));
  return pack;
}

__device__ __forceinline__ Stretch followed(const Rows& rows, Stretch stretch) {
  stretch.count -= stretch.step + stretch.count == rows.length;
  return stretch;
}

template <class T, int kCount>
class AdjointInputs {
 public:
  using OneStep = AdjointStep<double>;

  template <class Where>
  __device__ __forceinline__ AdjointInputs(const ScanArgs& args, const Where& where)
      : upstream_(args.rewards, where),
        factors_(args.step_gammas, where),
        next_z_(args.next_values, followed(args.rows, where)) {}

  __device__ __forceinline__ void decode(const ScanArgs& args, const Discounts&,
                                         OneStep (&steps)[kCount]) {
    T upstream[kCount], factors[kCount], next_z[kCount];
    upstream_.decode(args.rewards, upstream);
    factors_.decode(args.step_gammas, factors);
    next_z_.decode(args.next_values, next_z);
    RLHF_UNROLL
    for (int i = 0; i < kCount; ++i) steps[i] = OneStep::of(upstream[i], factors[i], next_z[i]);
  }

 private:
  Fetched<T, kCount> upstream_, factors_, next_z_;
};

template <class T, int kCount>
class TraceInputs {
 public:
  using OneStep = TraceStep<double>;

  template <class Where>
  __device__ __forceinline__ TraceInputs(const ScanArgs& args, const Where& where)
      : rewards_(args.rewards, where),
        values_(args.values, where),
        next_values_(args.next_values, where),
        gammas_(args.step_gammas, where),
        lams_(args.step_lams, where),
        log_ratios_(args.log_ratios, where),
        terminated_(args.terminated, where),
        truncated_(args.truncated, where) {}

  __device__ __forceinline__ void decode(const ScanArgs& args, const Discounts&,
                                         OneStep (&steps)[kCount]) {
    T rewards[kCount], values[kCount], next_values[kCount];
    T gammas[kCount], lams[kCount], log_ratios[kCount];
    rewards_.decode(args.rewards, rewards);
    values_.decode(args.values, values);
    next_values_.decode(args.next_values, next_values);
    gammas_.decode(args.step_gammas, gammas);
    lams_.decode(args.step_lams, lams);
    log_ratios_.decode(args.log_ratios, log_ratios);
    const unsigned terminated = terminated_.flags(args.terminated);
    const unsigned truncated = truncated_.flags(args.truncated);
    RLHF_UNROLL
    for (int i = 0; i < kCount; ++i) {
      steps[i] = OneStep::of({rewards[i], values[i], next_values[i], gammas[i], lams[i],
                              args.log_ratios ? trace_ratio<T>(double{log_ratios[i]}) : 1,
                              (terminated >> i & 1) != 0, (truncated >> i & 1) != 0},
                             args);
    }
  }

 private:
  Fetched<T, kCount> rewards_, values_, next_values_, gammas_, lams_, log_ratios_;
  Fetched<Flag, kCount> terminated_, truncated_;
};

}  // namespace

void vtrace(const ScanArgs& args, Context& context) {
  scan_episodes<TraceInputs, resident::kTraceRows, resident::kTraceColumns>(args, context);
}

void reverse_scan(const ScanArgs& args, Context& context) {
  scan_episodes<LinearInputs, resident::kLinearRows, resident::kColumns>(args, context);
}

void reverse_scan_backward(const ScanArgs& args, Context& context) {
  scan_episodes<AdjointInputs, resident::kAdjointRows, resident::kAdjointColumns>(args, context);
}

}  // namespace rlhf::cuda
