// masked_kl, ppo_loss, value_loss and masked_reduce: one pass each way, for any formula.
#include "cpu/ops.h"
#include "cpu/tasks.h"

namespace rlhf::RLHF_ISA {
namespace {

// The terms of one piece of a row.
template <class T, class F>
class Terms {
 public:
  using V = Vector<T>;

  RLHF_INLINE Terms(const LossArgs& args, int64_t row, Span span) : args_(args) {
    for (int k = 0; k < F::kInputs; ++k) {
      if (!args.inputs[k].per_row) continue;
      const V constant = splat<V>(args.inputs[k].constant(row));
      for (int i = 0; i < lesser(span.size(), kTile); i += kLanes<V>) {
        store(inputs_[k].at + i, constant);
      }
    }
  }

  // Calls body(i, term, keep) for each vector of the tile.
  template <class Body>
  RLHF_INLINE void for_each(const F formula, const Tile& tile, Body body) {
    const T* from[F::kInputs];
    RLHF_UNROLL
    for (int k = 0; k < F::kInputs; ++k) {
      const LossInput& input = args_.inputs[k];
      from[k] = input.tokens    ? tile.read(input.tokens, inputs_[k])
                : input.per_row ? inputs_[k].at
                                : kOnes<T>.at;
    }
    const uint8_t* mask = tile.read_mask(args_.mask, mask_);
    for (int i = 0, end = tile.padded; i < end; i += kLanes<V>) {
      V in[F::kInputs];
      RLHF_UNROLL
      for (int k = 0; k < F::kInputs; ++k) in[k] = load<V>(from[k] + i);
      body(i, formula(in), load_flags<V>(mask + i));
    }
  }

 private:
  const LossArgs& args_;
  Buffer<T> inputs_[F::kInputs];
  Buffer<uint8_t> mask_;
};

template <class T, class F>
__attribute__((flatten)) Totals<> forward_piece(const F formula, const LossArgs& args, int64_t row,
                                                Span span) {
  using V = Vector<T>;
  Terms<T, F> terms(args, row, span);
  Buffer<T> buffer;
  const Output per_token = args.per_token() ? args.loss : Output{};
  Totals<> totals;
  for_each_tile<kLanes<V>>(row, span, [&](const Tile& tile) {
    T* losses = tile.target(per_token, buffer);
    Totals<V> lanes;
    terms.for_each(formula, tile, [&](int i, const Term<V>& term, Mask<V> keep) {
      lanes.template add<F::kStats>(term, keep);
      store(losses + i, keep ? term.value : V{});
    });
    tile.commit(per_token, buffer);
    totals.absorb<F::kStats>(lanes, [](V x) { return sum_lanes(x); });
  });
  return totals;
}

template <class T, class F>
void forward(const F& formula, const LossArgs& args, Context& context) {
  const Tasks tasks{args.rows};
  Totals<> only;
  Totals<>* partials = tasks.count > 1 ? context.scratch<Totals<>>(tasks.count) : &only;
  tasks.run(context, [&](int64_t task, int64_t row, Span span) {
    const Totals<> piece = forward_piece<T>(formula, args, row, span);
    if (tasks.parts > 1) {
      partials[task] = piece;
    } else {
      const Totals<> closed = args.close_row(row, piece, piece.tokens, true);
      partials[task] = row == task * tasks.rows_each ? closed : partials[task].merge(closed);
    }
  });
  if (tasks.parts == 1) return args.finish(merge_all(partials, tasks.count));

  Totals<> totals;
  for (int64_t row = 0; row < args.rows.count; ++row) {
    const Totals<> whole = merge_all(partials + row * tasks.parts, tasks.parts);
    totals = totals.merge(args.close_row(row, whole, whole.tokens, true));
  }
  args.finish(totals);
}

template <class T, class F>
__attribute__((flatten)) void backward_piece(const F formula, const LossArgs& args, int64_t row,
                                             Span span) {
  using V = Vector<T>;
  Terms<T, F> terms(args, row, span);
  Buffer<T> upstream_buffer, gradient_buffer;
  const bool per_token = args.per_token();
  const V row_upstream = splat<V>(per_token ? 0 : args.row_upstream(row));
  const Mask<V> live = splat<V>(args.has_gradient()) != V{};
  for_each_tile<kLanes<V>>(row, span, [&](const Tile& tile) {
    const T* upstream = per_token ? tile.read(args.upstream, upstream_buffer) : nullptr;
    T* gradient = tile.target(args.gradient, gradient_buffer);
    terms.for_each(formula, tile, [&](int i, const Term<V>& term, Mask<V> keep) {
      const V factor = upstream ? load<V>(upstream + i) : row_upstream;
      store(gradient + i, keep & live ? term.slope * factor : V{});
    });
    tile.commit(args.gradient, gradient_buffer);
  });
}

}  // namespace

void loss(const Formula& formula, const LossArgs& args, Context& context) {
  with_formula(formula, args.compute,
               [&](const auto& f, auto zero) { forward<decltype(zero)>(f, args, context); });
}

void loss_backward(const Formula& formula, const LossArgs& args, Context& context) {
  with_formula(formula, args.compute, [&](const auto& f, auto zero) {
    Tasks{args.rows}.run(context, [&](int64_t, int64_t row, Span span) {
      backward_piece<decltype(zero)>(f, args, row, span);
    });
  });
}

}  // namespace rlhf::RLHF_ISA
