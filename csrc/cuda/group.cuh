// The threads that share a row: part of a warp, or a whole block.
//
// Every shuffle names the full warp. A group with no row left therefore does not leave early, but
// goes through the motions on an empty span.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/memory.cuh"

extern __shared__ __align__(16) double rlhf_shared[];

namespace rlhf::cuda {

constexpr unsigned kWholeWarp = 0xffffffff;

// Applies `shuffle` to each 32-bit word of a state.
template <class State, class Shuffle>
__device__ __forceinline__ State shuffle_words(const State& state, Shuffle shuffle) {
  struct Words {
    uint32_t at[sizeof(State) / 4];
  };
  Words words = bit_cast<Words>(state);
  RLHF_UNROLL
  for (uint32_t& word : words.at) word = shuffle(word);
  return bit_cast<State>(words);
}

struct Identity {
  template <class State>
  __device__ __forceinline__ State operator()(const State& state) const {
    return state;
  }
};

// The two plainest states that a group can reduce.
template <class T>
struct Total {
  T value;

  __device__ __forceinline__ Total merge(const Total& other) const { return {value + other.value}; }
};

template <class T>
struct Maximum {
  T value;

  __device__ __forceinline__ Maximum merge(const Maximum& other) const {
    return {at_least(value, other.value)};
  }
};

// The `shared_bytes` of a Plan, which come after the groups' slots.
template <class Layout>
__device__ __forceinline__ Layout* own_shared_memory() {
  return reinterpret_cast<Layout*>(rlhf_shared +
                                   (blockDim.x / kWarp + 1) * kSlotBytes / sizeof(double));
}

// What a group works on. If it is not `live`, the row is a valid one and the span is empty.
struct Piece {
  int64_t row;
  Span span;
  bool live;
};

class Group {
 public:
  const int size;
  const int lane;

  explicit __device__ __forceinline__ Group(int lanes)
      : size(lanes), lane(threadIdx.x & (lanes - 1)), width_(lanes < kWarp ? lanes : kWarp) {}

  __device__ __forceinline__ int rows_per_block() const { return blockDim.x >> shift(); }

  // This group's share of the rows that plan_rows gives to `block`. There must be a row.
  __device__ __forceinline__ Piece piece(const Rows& rows, int64_t block) const {
    const int64_t row = block * rows_per_block() + (threadIdx.x >> shift());
    if (row >= rows.count) return {0, {}, false};
    return {row, rows.span(row).part(blockIdx.y, gridDim.y, kTile), true};
  }

  // Calls body(pack) for this thread's packs. Neighbouring lanes get neighbouring packs.
  template <class Body>
  __device__ __forceinline__ void for_each_pack(const Piece& piece, Body body) const {
    const Span span = piece.span;
    for (int64_t i = (span.begin & -kPack) + lane * kPack; i < span.end; i += size * kPack) {
      body(Pack(piece.row, i, span, size * kPack));
    }
  }

  // finish(all lanes' states merged in lane order). Every lane gets the same bits, but only the
  // first warp merges the warps' states and runs `finish`: float64 is scarce on most cards.
  template <class State, class Finish = Identity>
  __device__ __forceinline__ auto reduce(State state, Finish finish = {}) const {
    using Result = decltype(finish(state));
    state = merge_lanes(state, width_);
    if (size <= kWarp) return from_first_lane(finish(state));
    const int warps = size / kWarp;
    publish(state, 0);
    if (lane < kWarp) {
      const Result result = finish(merge_lanes(slot<State>(lane & (warps - 1), 0), warps));
      if (lane == 0) slot<Result>(warps, 0) = result;
    }
    __syncthreads();  // The result has its own slot, so the next collective may follow at once.
    return slot<Result>(warps, 0);
  }

  // The same of `count` states in global memory, in an order that only `count` decides.
  template <class State, class Finish = Identity>
  __device__ __forceinline__ auto reduce_stored(const State* states, int64_t count,
                                                Finish finish = {}) const {
    State state{};
    for (int64_t i = lane; i < count; i += size) state = state.merge(states[i]);
    return reduce(state, finish);
  }

  // One tile of a reverse scan. `own` is this lane's map, and `carry` enters the tile; it becomes
  // the one that leaves. Returns the carry that enters this lane.
  //
  // `turn` must alternate from tile to tile. With two sets of slots, the next tile's barrier is
  // enough to keep a fast warp from overwriting what a slow one still reads.
  template <class Map>
  __device__ __forceinline__ double scan_from_end(Map own, double& carry, int turn) const {
    const int position = lane & (width_ - 1);
    for (int distance = 1; distance < width_; distance *= 2) {
      const Map other = from_later_lane(own, distance);
      if (position + distance < width_) own = own.merge(other);
    }

    double into_warp = carry;
    if (size > kWarp) {
      publish(own, turn);
      for (int warp = size / kWarp - 1; warp >= 0; --warp) {
        if (warp == lane / kWarp) into_warp = carry;
        carry = slot<Map>(warp, turn)(carry);
      }
    }
    const double leaving = own(into_warp);
    if (size <= kWarp) carry = from_first_lane(leaving);
    const double entering = from_later_lane(leaving, 1);
    return position == width_ - 1 ? into_warp : entering;
  }

 private:
  __device__ __forceinline__ int shift() const { return __ffs(size) - 1; }

  // Lane 0 gets the merge of the first `count` lanes. Others merge rubbish, which never reaches it.
  template <class State>
  __device__ __forceinline__ State merge_lanes(State state, int count) const {
    for (int distance = 1; distance < count; distance *= 2) {
      state = state.merge(from_later_lane(state, distance));
    }
    return state;
  }

  template <class State>
  __device__ __forceinline__ State from_later_lane(const State& state, int distance) const {
    return shuffle_words(
        state, [&](uint32_t word) { return __shfl_down_sync(kWholeWarp, word, distance, width_); });
  }

  template <class State>
  __device__ __forceinline__ State from_first_lane(const State& state) const {
    return shuffle_words(state,
                         [&](uint32_t word) { return __shfl_sync(kWholeWarp, word, 0, width_); });
  }

  template <class State>
  static __device__ __forceinline__ State& slot(int warp, int turn) {
    static_assert(sizeof(State) <= kSlotBytes);
    return reinterpret_cast<State*>(rlhf_shared + warp * kSlotBytes / sizeof(double))[turn];
  }

  // Shows the block the state of each warp's first lane.
  template <class State>
  __device__ __forceinline__ void publish(const State& state, int turn) const {
    if (lane % kWarp == 0) slot<State>(lane / kWarp, turn) = state;
    __syncthreads();
  }

  const int width_;  // The lanes of this group within one warp.
};

// The piece of a time-major buffer that plan_columns gives this thread.
struct Column {
  int64_t sequence;
  int64_t sequences;
  int64_t first_token;
  int64_t stride;
  Span steps;

  explicit __device__ __forceinline__ Column(const Rows& rows)
      : sequence(int64_t{blockIdx.x} * blockDim.x + threadIdx.x),
        sequences(rows.count * rows.columns),
        first_token(sequence + sequence / rows.columns * (rows.length - 1) * rows.columns),
        stride(rows.columns),
        steps(Span{0, rows.length}.part(blockIdx.y, gridDim.y, kStepsAhead)) {}

  __device__ __forceinline__ bool live() const { return sequence < sequences; }

  // Where a part's summary is kept: neighbouring threads at neighbouring addresses.
  __device__ __forceinline__ int64_t summary(int part) const { return part * sequences + sequence; }

  // Calls body(stretch) along this piece. Both the calls and each stretch run from late to early,
  // or with kForwards from early to late.
  template <bool kForwards = false, class Body>
  __device__ __forceinline__ void for_each_stretch(Body body) const {
    for (int64_t t = steps.end - 1; t >= steps.begin; t -= kStepsAhead) {
      const int count = lesser(t - steps.begin + 1, kStepsAhead);
      const int64_t step = kForwards ? steps.begin + steps.end - 1 - t : t;
      body(Stretch{first_token + step * stride, kForwards ? stride : -stride, count, step});
    }
  }
};

}  // namespace rlhf::cuda
