// The per-token losses: one pass each way, for any formula.
//
// Each block leaves one partial sum and a second launch adds them in index order: no atomics, and
// no counter that two streams could share.
#include "cuda/group.cuh"
#include "cuda/ops.h"

namespace rlhf::cuda {
namespace {

// The terms of one row.
template <class T, class F>
class Terms {
 public:
  __device__ __forceinline__ Terms(const LossArgs& args, int64_t row) {
    RLHF_UNROLL
    for (int k = 0; k < F::kInputs; ++k)
      constants_[k] = static_cast<T>(args.inputs[k].constant(row));
  }

  // Calls body(i, term, keep) for each token of the pack.
  template <class Body>
  __device__ __forceinline__ void for_each(const F& formula, const LossArgs& args, const Pack& pack,
                                           Body body) const {
    Fetched<T> fetched[F::kInputs];
    RLHF_UNROLL
    for (int k = 0; k < F::kInputs; ++k) fetched[k] = Fetched<T>(args.inputs[k].tokens, pack);
    const unsigned keep = Fetched<Flag>(args.mask, pack).kept(args.mask, pack.inside);
    T values[F::kInputs][kPack];
    RLHF_UNROLL
    for (int k = 0; k < F::kInputs; ++k) fetched[k].decode(args.inputs[k].tokens, values[k]);
    RLHF_UNROLL
    for (int i = 0; i < kPack; ++i) {
      T in[F::kInputs];
      RLHF_UNROLL
      for (int k = 0; k < F::kInputs; ++k) {
        in[k] = args.inputs[k].tokens ? values[k][i] : constants_[k];
      }
      body(i, formula(in), keep >> i & 1);
    }
  }

 private:
  T constants_[F::kInputs];
};

struct Sum {
  double value;

  __device__ __forceinline__ Sum merge(const Sum& other) const { return {value + other.value}; }
};

// Without `partials` this is the only block, and finishes the loss itself.
template <class T, class F>
__global__ void RLHF_ROW_BOUNDS(T, resident::kLoss<F>) loss_kernel(
    const F formula, const __grid_constant__ LossArgs args, int lanes, Totals<>* partials) {
  const Group group(lanes);
  Totals<> totals;
  for (int64_t block = blockIdx.x; block * group.rows_per_block() < args.rows.count;
       block += gridDim.x) {
    const Piece piece = group.piece(args.rows, block);
    const Terms<T, F> terms(args, piece.row);
    // The statistics run on from row to row in `share`, which saves the registers of a second set.
    Totals<> share = totals;
    totals = {share.loss, share.tokens, share.rows};
    share.loss = share.tokens = share.rows = 0;
    group.for_each_pack(piece, [&](const Pack& pack) {
      Totals<T> few;
      Vector<T, kPack> losses, derivatives;
      terms.for_each(formula, args, pack, [&](int i, const Term<T>& term, bool keep) {
        few.template add<F::kStats>(term, keep);
        losses.at[i] = keep ? term.value : 0;
        derivatives.at[i] = keep ? term.derivative : 0;
      });
      if (args.per_token()) store(args.loss.as<T>(), pack, losses);
      if (args.derivatives) store(args.derivatives.as<T>(), pack, derivatives);
      share.absorb<F::kStats>(few, [](T x) { return x; });
    });
    if (args.counts_rows() && gridDim.y == 1) {
      const double tokens = group.reduce(Sum{share.tokens}).value;
      if (std::is_same_v<F, MaskedReduce> && args.per_row()) {
        share.loss = group.reduce(Sum{share.loss}).value;
      }
      share = args.close_row(piece.row, share, tokens, piece.live && group.lane == 0);
    }
    totals = totals.merge(share);
  }
  totals = Group(blockDim.x).reduce(totals);
  if (threadIdx.x != 0) return;
  if (partials) {
    partials[int64_t{blockIdx.x} * gridDim.y + blockIdx.y] = totals;
  } else {
    args.finish(totals);
  }
}

// With `parts_per_row`, the partial sums are those of split rows that are still to be closed.
__global__ void RLHF_FINISH_BOUNDS finish_loss_kernel(const __grid_constant__ LossArgs args,
                                                      const Totals<>* partials, int64_t count,
                                                      int parts_per_row) {
  Totals<> totals;
  if (parts_per_row == 0) {
    for (int64_t i = threadIdx.x; i < count; i += kMostThreads) totals = totals.merge(partials[i]);
  } else {
    const Group warp(kWarp);
    for (int64_t row = threadIdx.x / kWarp; row < args.rows.count; row += kMostThreads / kWarp) {
      const Totals<> whole = warp.reduce_stored(partials + row * parts_per_row, parts_per_row);
      if (warp.lane == 0) totals = totals.merge(args.close_row(row, whole, whole.tokens, true));
    }
  }
  totals = Group(kMostThreads).reduce(totals);
  if (threadIdx.x == 0) args.finish(totals);
}

template <class T>
__global__ void RLHF_ROW_BOUNDS(T, resident::kLossBackward) loss_backward_kernel(
    const __grid_constant__ LossGradientArgs args, int lanes) {
  const Group group(lanes);
  const Piece piece = group.piece(args.rows, blockIdx.x);
  const bool per_token = args.per_token();
  const T row_upstream = per_token ? 0 : static_cast<T>(args.row_upstream(piece.row));
  const bool live = args.has_gradient();
  const Operand mask = args.mask_beside(row_upstream);
  group.for_each_pack(piece, [&](const Pack& pack) {
    Fetched<T> fetched_derivatives(args.derivatives, pack);
    Fetched<T> fetched_upstream = per_token ? Fetched<T>(args.upstream, pack) : Fetched<T>();
    const unsigned keep = Fetched<Flag>(mask, pack).kept(mask, pack.inside);
    T derivatives[kPack], upstream[kPack];
    fetched_derivatives.decode(args.derivatives, derivatives);
    fetched_upstream.decode(args.upstream, upstream);
    Vector<T, kPack> gradient;
    RLHF_UNROLL
    for (int i = 0; i < kPack; ++i) {
      const T factor = per_token ? upstream[i] : row_upstream;
      gradient.at[i] =
          live && (keep >> i & 1) ? (args.derivatives ? derivatives[i] : 1) * factor : 0;
    }
    store_narrowed(args.gradient, pack, gradient);
  });
}

template <class T, class F>
void forward(const F& formula, const LossArgs& args, Context& context) {
  const Plan plan = plan_sum(args.rows, wave(context, resident::kLoss<F>));
  const int64_t count = plan.blocks * plan.parts;
  Totals<>* partials = count > 1 ? context.scratch<Totals<>>(count) : nullptr;
  launch(loss_kernel<T, F>, plan, context, formula, args, plan.lanes, partials);
  if (!partials) return;
  const int parts_per_row = args.counts_rows() && plan.parts > 1 ? plan.parts : 0;
  launch(finish_loss_kernel, plan_blocks(1), context, args, partials, count, parts_per_row);
}

}  // namespace

void loss(const Formula& formula, const LossArgs& args, Context& context) {
  with_formula(formula, args.compute,
               [&](const auto& f, auto zero) { forward<decltype(zero)>(f, args, context); });
}

void loss_backward(const LossGradientArgs& args, Context& context) {
  const Plan plan = plan_map(args.rows, wave(context, resident::kLossBackward));
  with_compute_type(args.compute, [&](auto zero) {
    launch(loss_backward_kernel<decltype(zero)>, plan, context, args, plan.lanes);
  });
}

}  // namespace rlhf::cuda
