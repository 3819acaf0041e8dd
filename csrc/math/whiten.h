// Mean and variance that stay accurate when the mean dwarfs the spread.
#pragma once

#include <cfloat>

#include "common/rows.h"
#include "math/lanes.h"

namespace rlhf {

struct Moments {
  double count = 0;
  double mean = 0;
  double m2 = 0;  // The sum of squared distances from the mean.

  // Chan, Golub and LeVeque's update.
  RLHF_INLINE Moments merge(const Moments& other) const {
    if (other.count == 0) return *this;
    if (count == 0) return other;
    const double total = count + other.count;
    const double distance = other.mean - mean;
    const double share = other.count / total;
    return {total, mean + distance * share, m2 + other.m2 + distance * distance * count * share};
  }
};

// Sums of distances from the first entry seen: unlike Welford's update, no division per entry.
template <class V = double>
struct ShiftedSums {
  V count{};
  V shift{};
  V sum{};
  V squares{};

  RLHF_INLINE void add(V x, Mask<V> keep) {
    shift = count == V{} ? x : shift;
    count += indicator<V>(keep);
    include(keep ? x - shift : V{});
  }

  RLHF_INLINE void include(V distance) {
    sum += distance;
    squares += distance * distance;
  }

  // Moves the other's distances to this shift, which takes no division either.
  RLHF_INLINE ShiftedSums merge(const ShiftedSums& other) const {
    if (count == 0) return other;
    const V move = other.shift - shift;
    const V moved = other.sum + other.count * move;
    return {count + other.count, shift, sum + moved,
            squares + other.squares + move * (other.sum + moved)};
  }

  RLHF_INLINE Moments moments() const {
    if (count == 0) return {};
    const double excess = sum / count;
    return {count, shift + excess, squares - sum * excess};
  }
};

template <class V = double>
struct Whitening {
  V mean;
  V scale;
  V new_mean;

  RLHF_INLINE V operator()(V x, Mask<V> keep) const {
    return keep ? (x - mean) * scale + new_mean : V{};
  }
};

// The same in float32. The mean is taken off in two pieces, and the first subtraction is exact
// where it cancels. Both are halved, so that no difference overflows.
class FloatWhitening {
 public:
  FloatWhitening() = default;

  RLHF_INLINE FloatWhitening(const Whitening<>& wide) : half_mean_(wide.mean / 2) {
    const double scale =
        wide.scale < INFINITY ? at_most<double>(2 * wide.scale, FLT_MAX) : wide.scale;
    rest_ = {static_cast<float>(wide.mean / 2 - half_mean_), static_cast<float>(scale),
             static_cast<float>(wide.new_mean)};
  }

  RLHF_INLINE float operator()(float x, bool keep) const {
    return rest_(0.5f * x - half_mean_, keep);
  }

 private:
  float half_mean_;
  Whitening<float> rest_;
};

struct WhitenArgs {
  Dtype compute;
  Rows rows;  // Each sequence has statistics of its own.
  Operand x, mask;
  bool keep_mean;
  double correction;
  double eps;
  // If set, there is one row, and these (one per rank) replace its own statistics.
  const Moments* given = nullptr;
  int64_t given_count = 0;
  Output whitened;

  RLHF_INLINE Whitening<> whitening(const Moments& moments) const {
    const double divisor = moments.count - correction;
    const double variance = divisor <= 0 || moments.m2 < 0 ? 0 : moments.m2 / divisor;
    return {moments.mean, 1 / sqrt(variance + eps), keep_mean ? moments.mean : 0};
  }
};

}  // namespace rlhf
