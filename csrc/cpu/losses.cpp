// The per-token losses: one pass each way, for any formula.
#include "cpu/flags.h"
#include "cpu/ops.h"
#include "cpu/tasks.h"

namespace rlhf::RLHF_ISA {
namespace {

// Prefetches an operand's next tile, whatever its dtype.
class Lookahead {
 public:
  RLHF_INLINE Lookahead(const Operand& from, const Tile& tile)
      : size_(from ? size_of(from.dtype) : 0),
        first_(reinterpret_cast<uintptr_t>(from ? from.data : this) +
               (from.index(tile.row, tile.first) + kTile) * size_) {}

  RLHF_INLINE void fetch(int i) const {
    __builtin_prefetch(reinterpret_cast<const void*>(first_ + i * size_));
  }

 private:
  const int64_t size_;
  const uintptr_t first_;
};

template <class T, class F>
__attribute__((flatten)) Totals<> forward_piece(const F formula, const LossArgs& args, int64_t row,
                                                Span span) {
  using V = Vector<T>;
  Buffer<T> input_buffers[F::kInputs], loss_buffer, derivative_buffer;
  Buffer<uint8_t> mask_buffer;
  for (int k = 0; k < F::kInputs; ++k) {
    if (!args.inputs[k].per_row) continue;
    const V constant = splat<V>(args.inputs[k].constant(row));
    for (int i = 0; i < lesser(span.size(), kTile); i += kLanes<V>) {
      store(input_buffers[k].at + i, constant);
    }
  }

  const Output per_token = args.per_token() ? args.loss : Output{};
  Totals<> totals;
  for_each_tile<kLanes<V>>(row, span, [&](const Tile& tile) {
    const T* from[F::kInputs];
    RLHF_UNROLL
    for (int k = 0; k < F::kInputs; ++k) {
      const LossInput& input = args.inputs[k];
      from[k] = input.tokens    ? tile.read(input.tokens, input_buffers[k])
                : input.per_row ? input_buffers[k].at
                                : kOnes<T>.at;
    }
    T* losses = per_token ? tile.target(per_token, loss_buffer) : nullptr;
    T* derivatives = args.derivatives ? tile.target(args.derivatives, derivative_buffer) : nullptr;

    // Vectors at either end that are all padding are not computed.
    const uint8_t* mask = tile.read_mask(args.mask, mask_buffer);
    const Extent kept = extent_of(mask, tile.size).in_whole<V>();
    if (losses) kept.clear_around(losses, tile.padded);
    if (derivatives) kept.clear_around(derivatives, tile.padded);
    // Memory is kept busy with the next tile meanwhile.
    const Lookahead mask_ahead(args.mask, tile);
    Totals<V> lanes;
    const auto add = [&](int i, Mask<V> keep) {
      V in[F::kInputs];
      RLHF_UNROLL
      for (int k = 0; k < F::kInputs; ++k) {
        in[k] = load<V>(from[k] + i);
        __builtin_prefetch(from[k] + i + kTile);
      }
      mask_ahead.fetch(i);
      const Term<V> term = formula(in);
      lanes.template add<F::kStats>(term, keep);
      if (losses) store(losses + i, keep ? term.value : V{});
      if (derivatives) store(derivatives + i, keep ? term.derivative : V{});
    };
    if (kept.count == kept.end - kept.begin) {
      for (int i = kept.begin; i < kept.end; i += kLanes<V>) add(i, ~Mask<V>{});
    } else {
      for (int i = kept.begin; i < kept.end; i += kLanes<V>) add(i, load_flags<V>(mask + i));
    }
    tile.commit(per_token, loss_buffer);
    tile.commit(args.derivatives, derivative_buffer);
    lanes.tokens = V{};  // The extent has counted them, so the loop need not.
    totals.tokens += kept.count;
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

template <class T>
__attribute__((flatten)) void backward_piece(const LossGradientArgs& args, int64_t row, Span span) {
  using V = Vector<T>;
  Buffer<T> derivative_buffer, upstream_buffer, gradient_buffer;
  Buffer<uint8_t> mask_buffer;
  const bool per_token = args.per_token();
  const V row_upstream = splat<V>(per_token ? 0 : args.row_upstream(row));
  const Operand mask = args.has_gradient() ? args.mask_beside(row_upstream[0]) : Operand{};
  const Buffer<uint8_t>& unmasked = args.has_gradient() ? kOnes<uint8_t> : kZeros<uint8_t>;
  for_each_tile<kLanes<V>>(row, span, [&](const Tile& tile) {
    const T* derivatives = tile.read(args.derivatives, derivative_buffer, kOnes<T>);
    const T* upstream = per_token ? tile.read(args.upstream, upstream_buffer) : nullptr;
    const uint8_t* keep = tile.read(mask, mask_buffer, unmasked);
    T* gradient = tile.target(args.gradient, gradient_buffer);
    for (int i = 0, end = tile.padded; i < end; i += kLanes<V>) {
      const V factor = upstream ? load<V>(upstream + i) : row_upstream;
      store(gradient + i, load_flags<V>(keep + i) ? load<V>(derivatives + i) * factor : V{});
    }
    tile.commit(args.gradient, gradient_buffer);
  });
}

}  // namespace

void loss(const Formula& formula, const LossArgs& args, Context& context) {
  with_formula(formula, args.compute,
               [&](const auto& f, auto zero) { forward<decltype(zero)>(f, args, context); });
}

void loss_backward(const LossGradientArgs& args, Context& context) {
  with_compute_type(args.compute, [&](auto zero) {
    Tasks{args.rows}.run(context, [&](int64_t, int64_t row, Span span) {
      backward_piece<decltype(zero)>(args, row, span);
    });
  });
}

}  // namespace rlhf::RLHF_ISA
