#include "cpu/ops.h"
#include "cpu/tasks.h"

namespace rlhf::RLHF_ISA {
namespace {

RLHF_INLINE Tile moved(Tile tile, int64_t distance) {
  tile.first += distance;
  return tile;
}

template <class T>
double dot(const RowDotsArgs& args, int64_t row, int64_t id) {
  using V = Vector<T>;
  Buffer<T> buffers[2];
  double total = 0;
  for_each_tile<kLanes<V>>(0, args.rows.span(row), [&](const Tile& tile) {
    const T* hidden = tile.read(args.hidden, buffers[0]);
    const T* weight = moved(tile, (id - row) * args.rows.length).read(args.weight.data, buffers[1]);
    V sum{};
    for (int i = 0; i < tile.padded; i += kLanes<V>)
      sum += load<V>(hidden + i) * load<V>(weight + i);
    total += sum_lanes(sum);
  });
  return total;
}

template <class T>
void add_up(const RowSumsArgs& args, int64_t row, Span span) {
  using V = Vector<T>;
  Buffer<T> input, output;
  for_each_tile<kLanes<V>>(0, span, [&](const Tile& tile) {
    T* sums = tile.target(args.sums, output);
    clear(sums, 0, tile.padded);
    args.for_each_entry<T>(row, [&](T factor, int64_t distance) {
      const T* from = moved(tile, distance).read(args.table.data, input);
      for (int i = 0; i < tile.padded; i += kLanes<V>) {
        store(sums + i, load<V>(sums + i) + factor * load<V>(from + i));
      }
    });
    tile.commit(args.sums, output);
  });
}

}  // namespace

void row_dots(const RowDotsArgs& args, Context& context) {
  with_compute_type(args.compute, [&](auto zero) {
    in_parallel(context, args.logits.size, args.rows.length, [&](int64_t begin, int64_t end) {
      for (int64_t entry = begin; entry < end; ++entry) {
        const int64_t row = entry / args.ids_each, id = args.ids.integer(entry);
        args.finish(entry, id, args.weight.has(id) ? dot<decltype(zero)>(args, row, id) : 0);
      }
    });
  });
}

void row_sums(const RowSumsArgs& args, Context& context) {
  with_compute_type(args.compute, [&](auto zero) {
    Tasks{args.rows}.run(
        context, [&](int64_t, int64_t row, Span span) { add_up<decltype(zero)>(args, row, span); });
  });
}

}  // namespace rlhf::RLHF_ISA
