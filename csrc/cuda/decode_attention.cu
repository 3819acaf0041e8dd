// Attention for one new token a row, in two launches.
//
// In the first, a block takes one key head and one part of a team's prefix or of a row's tail. It
// copies 32 keys at a time to shared memory, where all its queries meet them: a warp has four
// queries, and a lane has a key for the logits, and then some columns for the weighted sums. The
// second launch merges each query's parts. The grid depends on no length, so a graph can hold it.
#include "cuda/group.cuh"
#include "cuda/ops.h"

namespace rlhf::cuda {
namespace {

constexpr int kOwnQueries = 4;  // Of a warp.
// Keys and values go through shared memory in slices of this many columns. The padding puts the
// lanes' keys in different banks.
constexpr int kSlice = 128, kSliceStride = kSlice + kPack;
constexpr int kOwnColumns = kSlice / kWarp;

using Floats = Vector<float, kPack>;

// What the first launch leaves for the second, for each query and part.
struct Parts {
  RunningSoftmax* softmaxes;
  float* sums;
  int prefix_parts, count;
};

struct Tile {
  float at[kWarp][kSliceStride];
};

__host__ __device__ constexpr int padded(int width) { return (width + kPack - 1) / kPack * kPack; }

// Elements `column` to `column + kPack` of a vector, with zeros from its `width` on.
__device__ __forceinline__ Fetched<float> fetch(const Operand& from, int64_t offset, int column,
                                                int width) {
  return {from, Pack(0, offset + column, {offset, offset + width}, 0)};
}

// A head of up to kSlices * kSlice columns.
template <int kSlices>
class Block {
 public:
  __device__ __forceinline__ Block(const DecodeAttentionArgs& args, const Parts& parts)
      : args_(args),
        parts_(parts),
        tile_(*own_shared_memory<Tile>()),
        queries_(reinterpret_cast<float*>(&tile_ + 1)) {}

  __device__ __forceinline__ void run() {
    const int most = blockDim.x / kWarp * kOwnQueries, turns = (args_.group + most - 1) / most;
    const int team_rows = args_.team_rows(most);
    row_ = blockIdx.x / turns / args_.key_heads;
    key_head_ = blockIdx.x / turns % args_.key_heads;
    first_head_ = blockIdx.x % turns * most;
    heads_ = lesser(most, args_.group - first_head_);
    const bool is_prefix = static_cast<int>(blockIdx.y) < parts_.prefix_parts;
    if (is_prefix && args_.joins_row_before(row_, team_rows)) return;
    count_ = heads_ * (is_prefix ? args_.team_end(row_, team_rows) - row_ : 1);
    segment_ = is_prefix ? args_.prefix(row_) : args_.tail(row_);

    int earliest = segment_.length;
    for (int i = 0; i < count_; i += heads_) earliest = lesser(earliest, first_seen(i));
    const Span seen{earliest, segment_.length};
    const Span own = is_prefix ? seen.part(blockIdx.y, parts_.prefix_parts, kWarp)
                               : seen.part(blockIdx.y - parts_.prefix_parts,
                                           parts_.count - parts_.prefix_parts, kWarp);
    if (own.size() > 0) load_queries();
    for (int at = own.begin; at < own.end; at += kWarp) attend(at, lesser(kWarp, own.end - at));
    store();
  }

 private:
  // Among the block's queries.
  static __device__ __forceinline__ int own_query(int i) {
    return threadIdx.x / kWarp * kOwnQueries + i;
  }

  // Among all queries.
  __device__ __forceinline__ int64_t index_of(int query) const {
    return ((row_ + query / heads_) * args_.key_heads + key_head_) * args_.group + first_head_ +
           query % heads_;
  }

  __device__ __forceinline__ int first_seen(int query) const {
    return args_.first_seen(row_ + query / heads_, segment_);
  }

  // Each warp loads its own. The barriers of the first `load_tile` come before any use.
  __device__ __forceinline__ void load_queries() {
    const int width = args_.keys.width;
    RLHF_UNROLL
    for (int i = 0; i < kOwnQueries; ++i) {
      const int query = own_query(i);
      seen_from_[i] = query < count_ ? first_seen(query) : segment_.length;
      for (int column = warp_.lane * kPack; column < width; column += kWarp * kPack) {
        Floats loaded{};
        if (query < count_) {
          fetch(args_.queries, index_of(query) * width, column, width)
              .decode(args_.queries, loaded.at);
        }
        *reinterpret_cast<Floats*>(queries_ + query * padded(width) + column) = loaded;
      }
    }
  }

  // Copies a slice of `size` vectors, from position `at` on. A warp reads one vector at a time.
  __device__ __forceinline__ void load_tile(const Pool& pool, int slice, int at, int size) {
    constexpr int kAtOnce = 4;
    const int warps = blockDim.x / kWarp, column = warp_.lane * kPack;
    __syncthreads();  // Other warps may still be reading the tile.
    for (int first = threadIdx.x / kWarp; first < size; first += kAtOnce * warps) {
      Fetched<float> fetched[kAtOnce];
      RLHF_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * warps >= size || slice * kSlice + column >= pool.width) continue;
        const int64_t offset = args_.offset(pool, key_head_, segment_, at + first + i * warps);
        fetched[i] = fetch(pool.data, offset, slice * kSlice + column, pool.width);
      }
      RLHF_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        Floats loaded;
        fetched[i].decode(pool.data, loaded.at);
        if (first + i * warps < size)
          *reinterpret_cast<Floats*>(&tile_.at[first + i * warps][column]) = loaded;
      }
    }
    __syncthreads();
  }

  __device__ __forceinline__ void attend(int at, int size) {
    const bool has_queries = own_query(0) < count_;
    float weights[kOwnQueries] = {};
    for (int slice = 0; slice * kSlice < args_.keys.width; ++slice) {
      load_tile(args_.keys, slice, at, size);
      if (has_queries && warp_.lane < size) multiply(slice, weights);
    }
    if (has_queries) weigh(at, size, weights);
    RLHF_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      if (slice * kSlice >= args_.values.width) break;
      load_tile(args_.values, slice, at, size);
      for (int key = 0; has_queries && key < size; ++key) {
        const Floats value = *reinterpret_cast<Floats*>(&tile_.at[key][warp_.lane * kOwnColumns]);
        RLHF_UNROLL
        for (int i = 0; i < kOwnQueries; ++i) {
          const float weight =
              bit_cast<float>(__shfl_sync(kWholeWarp, bit_cast<uint32_t>(weights[i]), key));
          RLHF_UNROLL
          for (int j = 0; j < kOwnColumns; ++j) sums_[i][slice][j] += weight * value.at[j];
        }
      }
    }
  }

  // Adds a slice's share to the products of this lane's key and this warp's queries.
  __device__ __forceinline__ void multiply(int slice, float (&products)[kOwnQueries]) const {
    const int stride = padded(args_.keys.width), end = lesser(kSlice, stride - slice * kSlice);
    for (int column = 0; column < end; column += kPack) {
      const Floats key = *reinterpret_cast<const Floats*>(&tile_.at[warp_.lane][column]);
      RLHF_UNROLL
      for (int i = 0; i < kOwnQueries; ++i) {
        const Floats query = *reinterpret_cast<const Floats*>(queries_ + own_query(i) * stride +
                                                              slice * kSlice + column);
        RLHF_UNROLL
        for (int j = 0; j < kPack; ++j) products[i] += key.at[j] * query.at[j];
      }
    }
  }

  // Turns products into weights. A lane adds up its own, and `store` adds the lanes.
  __device__ __forceinline__ void weigh(int at, int size, float (&products)[kOwnQueries]) {
    RLHF_UNROLL
    for (int i = 0; i < kOwnQueries; ++i) {
      const bool seen = warp_.lane < size && at + warp_.lane >= seen_from_[i];
      const float logit = seen ? args_.logit(products[i]) : -INFINITY;
      const float factor = softmaxes_[i].raise(warp_.reduce(Maximum<float>{logit}).value);
      RLHF_UNROLL
      for (int j = 0; j < kSlices * kOwnColumns; ++j)
        sums_[i][j / kOwnColumns][j % kOwnColumns] *= factor;
      products[i] = exp_scaled(logit - softmaxes_[i].max, 1.0f);
      softmaxes_[i].sum += products[i];
    }
  }

  __device__ __forceinline__ void store() {
    RLHF_UNROLL
    for (int i = 0; i < kOwnQueries; ++i) {
      if (own_query(i) >= count_) return;
      const int64_t part = index_of(own_query(i)) * parts_.count + blockIdx.y;
      softmaxes_[i].sum = warp_.reduce(Total<float>{softmaxes_[i].sum}).value;
      if (warp_.lane == 0) parts_.softmaxes[part] = softmaxes_[i];
      RLHF_UNROLL
      for (int slice = 0; slice < kSlices; ++slice) {
        const int column = slice * kSlice + warp_.lane * kOwnColumns;
        if (column >= args_.values.width) continue;
        store_whole(parts_.sums + part * padded(args_.values.width) + column,
                    bit_cast<Floats>(sums_[i][slice]));
      }
    }
  }

  const DecodeAttentionArgs& args_;
  const Parts& parts_;
  const Group warp_{kWarp};
  Tile& tile_;
  float* const queries_;
  int64_t row_;
  int key_head_, first_head_, heads_, count_;
  Segment segment_;
  int seen_from_[kOwnQueries];
  RunningSoftmax softmaxes_[kOwnQueries];
  float sums_[kOwnQueries][kSlices][kOwnColumns] = {};
};

// For Blackwell, ptxas spills in the 128 registers that two resident blocks would leave a thread.
#if __CUDA_ARCH__ >= 1000
constexpr int kFewestResident = 1;
#else
constexpr int kFewestResident = resident::kDecodeAttention;
#endif

template <int kSlices>
__global__ void __launch_bounds__(kMostThreads / kSlices, kFewestResident)
    decode_attention_kernel(const __grid_constant__ DecodeAttentionArgs args,
                            const __grid_constant__ Parts parts) {
  Block<kSlices>(args, parts).run();
}

// A warp for each query.
__global__ void RLHF_FINISH_BOUNDS
merge_parts_kernel(const __grid_constant__ DecodeAttentionArgs args, const Parts parts) {
  const int heads = args.key_heads * args.group, width = args.values.width;
  const int64_t query = int64_t{blockIdx.x} * (blockDim.x / kWarp) + threadIdx.x / kWarp;
  if (query >= args.rows * heads) return;
  const RunningSoftmax* own = parts.softmaxes + query * parts.count;
  RunningSoftmax all;
  for (int i = 0; i < parts.count; ++i) {
    all.raise(own[i].max);
    all.sum += own[i].sum * exp_scaled(own[i].max - all.max, 1.0f);
  }
  const float normalizer = all.normalizer(args.sinks, query % heads);
  for (int column = threadIdx.x % kWarp; column < width; column += kWarp) {
    float sum = 0;
    for (int i = 0; i < parts.count; ++i) {
      const float part = parts.sums[(query * parts.count + i) * padded(width) + column];
      sum += part * exp_scaled(own[i].max - all.max, 1.0f);
    }
    args.output.set(query * width + column, sum * normalizer);
  }
}

}  // namespace

void decode_attention(const DecodeAttentionArgs& args, Context& context) {
  const bool is_wide = greater(args.keys.width, args.values.width) > kSlice;
  // A block of wide heads has half the queries, or they would not fit in shared memory.
  const int threads = is_wide ? kMostThreads / 2 : kMostThreads;
  const int most = threads / kWarp * kOwnQueries;
  const int64_t each_row = args.key_heads * ceil_div(args.group, most);
  const int64_t blocks = wave(context, resident::kDecodeAttention);
  const int64_t teams = ceil_div(args.rows, args.team_rows(most));
  const int prefix_parts = parts_of_keys(args.longest_prefix, teams * each_row, blocks);
  const int count = prefix_parts + parts_of_keys(args.longest_tail, args.rows * each_row, blocks);

  const int64_t queries = args.rows * args.key_heads * args.group;
  const Parts parts{context.scratch<RunningSoftmax>(queries * count),
                    context.scratch<float>(queries * count * padded(args.values.width)),
                    prefix_parts, count};
  const int shared_bytes = sizeof(Tile) + most * padded(args.keys.width) * sizeof(float);
  const Plan plan{kWarp, threads, args.rows * each_row, count, shared_bytes};
  launch(is_wide ? decode_attention_kernel<2> : decode_attention_kernel<1>, plan, context, args,
         parts);
  launch(merge_parts_kernel, plan_warps(queries), context, args, parts);
}

}  // namespace rlhf::cuda
