// sample_tokens. A block takes a row, and each of its warps one part of the columns.
#include "cuda/group.cuh"
#include "cuda/logits.cuh"
#include "cuda/ops.h"

namespace rlhf::cuda {
namespace {

// See math/sampling.h. With no Storage, which serves float64, logits are read one by one.
template <class T, class Storage>
class Reader {
 public:
  static constexpr int kParts = kMostThreads / kWarp;
  static constexpr int kBins = kBinBytes / sizeof(T);

  struct Shared {
    Mass<T> parts[kParts];
    double bins[kBins];
    // A column for each thread. With no atomics, a call repeats its bits.
    T own_bins[kBins][kMostThreads];
  };

  __device__ __forceinline__ Reader(const SamplingArgs& args, int64_t row)
      : row_(args.logits.row(row)),
        length_(args.rows.length),
        scale_(args.scale),
        shared_(*own_shared_memory<Shared>()) {}

  __device__ __forceinline__ Mass<T> part(int i) const { return shared_.parts[i]; }
  __device__ __forceinline__ double bin(int i) const { return shared_.bins[i]; }

  __device__ __forceinline__ void weigh(Span columns, T edge) {
    T max = kLowest<T>, sum = 0;
    for_each_batch(columns, [&](auto& logits) {
      if (edge > -INFINITY) {
        RLHF_UNROLL
        for (T& x : logits) x = x < edge ? -INFINITY : x;
      }
      T raised = max;
      RLHF_UNROLL
      for (const T x : logits) raised = at_least(raised, x);
      sum *= exp_scaled(max - raised, scale_);
      max = raised;
      RLHF_UNROLL
      for (const T x : logits) sum += exp_scaled(x - max, scale_);
    });
    const T warps_max = warp_.reduce(Maximum<T>{max}).value;
    sum = warp_.reduce(Total<T>{sum * exp_scaled(max - warps_max, scale_)}).value;
    __syncthreads();  // Other warps may still be reading the earlier parts.
    if (warp_.lane == 0) shared_.parts[warp_index()] = {warps_max, sum};
    __syncthreads();
  }

  template <class Weight>
  __device__ __forceinline__ Extent<T> fill(const Window<T>& window, Weight weight) {
    for (int i = 0; i < kBins; ++i) shared_.own_bins[i][threadIdx.x] = 0;
    Extent<T> extent;
    for_each_batch({0, length_}, [&](auto& logits) {
      RLHF_UNROLL
      for (const T x : logits) {
        // -infinity, which also pads a batch, weighs nothing and never moves the edge.
        if (!window.holds(x) || x == -INFINITY) continue;
        shared_.own_bins[window.bin_of(x)][threadIdx.x] += weight(x);
        extent = extent.merge({x, x});
      }
    });
    // Its barriers also keep the sums below apart from the writes above and from earlier reads.
    extent = Group(kMostThreads).reduce(extent);
    for (int i = warp_index(); i < kBins; i += kParts) {
      T sum = 0;
      for (int k = warp_.lane; k < kMostThreads; k += kWarp) sum += shared_.own_bins[i][k];
      sum = warp_.reduce(Total<T>{sum}).value;
      if (warp_.lane == 0) shared_.bins[i] = sum;
    }
    __syncthreads();
    return extent;
  }

 private:
  static __device__ __forceinline__ int warp_index() { return threadIdx.x / kWarp; }

  // Calls body(an array of logits) for this thread's share of its warp's part of `columns`.
  template <class Body>
  __device__ __forceinline__ void for_each_batch(Span columns, Body body) const {
    columns = even_part(columns, warp_index(), kParts);
    Span middle{columns.end, columns.end};
    if constexpr (!std::is_void_v<Storage>) {
      constexpr int kWidth = 4 * Storage::kPerWord, kStride = kWarp * kWidth;
      middle = chunked<Storage, kWidth>(row_.data, columns);
      const int64_t first = middle.begin + warp_.lane * kWidth;
      Chunks<Storage, kDrawnChunks, kWidth, true> chunks(row_.data, first, kStride);
      for (int64_t left = middle.end - first; left > 0; left -= kDrawnChunks * kStride) {
        // Apart, so that a whole batch's loads have no conditions.
        if (left > (kDrawnChunks - 1) * kStride) {
          chunks.fetch(kDrawnChunks, left > (2 * kDrawnChunks - 1) * kStride);
        } else {
          chunks.fetch((static_cast<int>(left) + kStride - 1) / kStride, false);
        }
        float decoded[kDrawnChunks][kWidth], logits[kDrawnChunks * kWidth];
        chunks.decode(decoded);
        memcpy(logits, decoded, sizeof(logits));
        body(logits);
      }
    }
    for (int64_t i = columns.begin + warp_.lane; i < columns.end - middle.size(); i += kWarp) {
      T logit[] = {static_cast<T>(row_.real(i < middle.begin ? i : i + middle.size()))};
      body(logit);
    }
  }

  const Operand row_;
  const int64_t length_;
  const T scale_;
  const Group warp_{kWarp};
  Shared& shared_;
};

template <class T, class Storage>
__global__ void RLHF_ROW_BOUNDS(T, resident::kSampling) sample_tokens_kernel(
    const __grid_constant__ SamplingArgs args) {
  Reader<T, Storage> reader(args, blockIdx.x);
  Draw<T, Reader<T, Storage>>(args, reader).run(blockIdx.x, threadIdx.x == 0);
}

template <class T, class Storage>
void launch_draw(const SamplingArgs& args, Context& context) {
  Plan plan = plan_blocks(args.rows.count);
  plan.shared_bytes = sizeof(typename Reader<T, Storage>::Shared);
  launch(sample_tokens_kernel<T, Storage>, plan, context, args);
}

}  // namespace

void sample_tokens(const SamplingArgs& args, Context& context) {
  switch (args.logits.first.dtype) {
    case Dtype::kBFloat16:
      return launch_draw<float, BFloat16>(args, context);
    case Dtype::kFloat16:
      return launch_draw<float, Float16>(args, context);
    case Dtype::kFloat32:
      return launch_draw<float, Float32>(args, context);
    default:
      return launch_draw<double, void>(args, context);
  }
}

}  // namespace rlhf::cuda
