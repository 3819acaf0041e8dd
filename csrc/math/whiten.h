// Mean and variance that stay accurate when the mean dwarfs the spread.
#pragma once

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
