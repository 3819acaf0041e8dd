#include "cpu/flags.h"
#include "cpu/ops.h"
#include "cpu/tasks.h"

namespace rlhf::RLHF_ISA {
namespace {

template <class T>
RowKl penalise(const KlRewardsArgs& args, int64_t row, Span span) {
  using V = Vector<T>;
  Buffer<T> logprobs_buffer, ref_buffer, rewards_buffer;
  Buffer<uint8_t> mask_buffer;
  const V beta = splat<V>(args.beta.value());
  const Estimator estimator = args.estimator;
  RowKl piece;
  for_each_tile<kLanes<V>>(row, span, [&](const Tile& tile) {
    const T* logprobs = tile.read(args.logprobs, logprobs_buffer);
    const T* ref = tile.read(args.ref_logprobs, ref_buffer);
    const uint8_t* mask = tile.read_mask(args.mask, mask_buffer);
    T* rewards = tile.target(args.rewards, rewards_buffer);
    const Extent kept = extent_of(mask, tile.size);
    const Extent vectors = kept.in_whole<V>();
    vectors.clear_around(rewards, tile.padded);
    V kl{};
    for (int i = vectors.begin; i < vectors.end; i += kLanes<V>) {
      const Penalty<V> p = penalty(estimator, beta, load<V>(logprobs + i), load<V>(ref + i),
                                   load_flags<V>(mask + i));
      kl += p.kl;
      store(rewards + i, p.reward);
    }
    tile.commit(args.rewards, rewards_buffer);
    piece =
        piece.merge({sum_lanes(kl), kept.count == 0 ? -1 : tile.first + kept.end - 1, kept.count});
  });
  return piece;
}

template <class T>
void run(const KlRewardsArgs& args, Context& context) {
  const Tasks tasks{args.rows};
  RowKl* pieces = tasks.parts > 1 ? context.scratch<RowKl>(tasks.count) : nullptr;
  tasks.run(context, [&](int64_t task, int64_t row, Span span) {
    const RowKl piece = penalise<T>(args, row, span);
    if (pieces) {
      pieces[task] = piece;
    } else {
      args.finish_row<T>(row, piece);
    }
  });
  for (int64_t row = 0; pieces && row < args.rows.count; ++row) {
    args.finish_row<T>(row, merge_all(pieces + row * tasks.parts, tasks.parts));
  }
}

}  // namespace

void kl_rewards(const KlRewardsArgs& args, Context& context) {
  with_compute_type(args.compute, [&](auto zero) { run<decltype(zero)>(args, context); });
}

}  // namespace rlhf::RLHF_ISA
