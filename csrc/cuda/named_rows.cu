#include "cuda/group.cuh"
#include "cuda/ops.h"

namespace rlhf::cuda {
namespace {

template <class T>
__device__ __forceinline__ Fetched<T> fetch_at(const Table& table, Pack pack, int64_t distance) {
  pack.first += distance;
  return Fetched<T>(table.data, pack);
}

// A warp for each id, so padding costs one load.
template <class T>
__global__ void RLHF_ROW_BOUNDS(T, resident::kNamedRows) row_dots_kernel(
    const __grid_constant__ RowDotsArgs args) {
  const Group warp(kWarp);
  const int64_t entry = int64_t{blockIdx.x} * warp.rows_per_block() + threadIdx.x / kWarp;
  if (entry >= args.logits.size) return;
  const int64_t row = entry / args.ids_each, id = args.ids.integer(entry);
  Total<T> dot{};
  if (args.weight.has(id)) {
    warp.for_each_pack({row, args.rows.span(row), true}, [&](const Pack& pack) {
      Fetched<T> fetched_hidden(args.hidden, pack);
      T hidden[kPack], weight[kPack];
      fetch_at<T>(args.weight, pack, (id - row) * args.rows.length)
          .decode(args.weight.data, weight);
      fetched_hidden.decode(args.hidden, hidden);
      RLHF_UNROLL
      for (int i = 0; i < kPack; ++i) dot.value += hidden[i] * weight[i];
    });
    dot = warp.reduce(dot);
  }
  if (warp.lane == 0) args.finish(entry, id, dot.value);
}

// Each sum belongs to one thread, so there are no atomics.
template <class T>
__global__ void RLHF_ROW_BOUNDS(T, resident::kNamedRows) row_sums_kernel(
    const __grid_constant__ RowSumsArgs args, int lanes) {
  const Group group(lanes);
  const Piece piece = group.piece(args.rows, blockIdx.x);
  group.for_each_pack(piece, [&](const Pack& pack) {
    Vector<T, kPack> sums{};
    args.for_each_entry<T>(piece.row, [&](T factor, int64_t distance) {
      T values[kPack];
      fetch_at<T>(args.table, pack, distance).decode(args.table.data, values);
      RLHF_UNROLL
      for (int i = 0; i < kPack; ++i) sums.at[i] += factor * values[i];
    });
    store_narrowed(args.sums, pack, sums);
  });
}

}  // namespace

void row_dots(const RowDotsArgs& args, Context& context) {
  with_compute_type(args.compute, [&](auto zero) {
    launch(row_dots_kernel<decltype(zero)>, plan_warps(args.logits.size), context, args);
  });
}

void row_sums(const RowSumsArgs& args, Context& context) {
  const Plan plan = plan_map(args.rows, wave(context, resident::kNamedRows));
  with_compute_type(args.compute, [&](auto zero) {
    launch(row_sums_kernel<decltype(zero)>, plan, context, args, plan.lanes);
  });
}

}  // namespace rlhf::cuda
