// The exponential, with the two differences from it that cancel near 0.
#pragma once

#include "math/lanes.h"

namespace rlhf {

template <class V>
struct Exponential {
  V value;      // e^x
  V minus_one;  // e^x - 1
  V excess;     // e^x - 1 - x, never negative
};

// 1/k! + r/(k+1)! + ... up to the term in 1/kLast!.
template <int k, int kLast, int64_t kFactorial, class V>
RLHF_INLINE V taylor_tail(V r) {
  const V coefficient = splat<V>(1.0 / kFactorial);
  if constexpr (k == kLast) {
    return coefficient;
  } else {
    return coefficient + r * taylor_tail<k + 1, kLast, kFactorial*(k + 1)>(r);
  }
}

// e^x = 2^n e^r with |r| <= ln(2) / 2. Where n is 0, the series' own tail is the difference that
// subtracting would lose. Overflows to infinity; stops at the smallest normal numbers, not at 0.
template <class V>
RLHF_INLINE Exponential<V> exponential(V x) {
  constexpr bool kDouble = sizeof(Lane<V>) == 8;
  constexpr int kMantissaBits = kDouble ? 52 : 23;
  // ln 2 in two pieces, the first short enough for its product with n to be exact.
  constexpr double kLn2High = kDouble ? 0x1.62e42feep-1 : 0x1.62e4p-1;
  constexpr double kLn2Low = kDouble ? 0x1.a39ef35793c76p-33 : 0x1.7f7d1cf79abcap-20;
  // Adding this rounds to an integer and leaves the biased exponent of 2^(n-1) in the low bits.
  // 2^n itself would overflow before e^x does.
  constexpr double kRound = kDouble ? 0x1.8p52 + 1022 : 0x1.8p23 + 126;

  const V limited = kDouble ? clamp(x, -707, 710) : clamp(x, -86, 89);
  const V rounded = limited * splat<V>(M_LOG2E) + splat<V>(kRound);
  const V n = rounded - splat<V>(kRound);
  const V r = limited - n * splat<V>(kLn2High) - n * splat<V>(kLn2Low);
  const V tail = r * r * taylor_tail<2, kDouble ? 14 : 7, 2>(r);
  const V half_scale =
      bit_cast<V>(bit_cast<typename LaneTraits<V>::Bits>(rounded) << kMantissaBits);

  const V value = half_scale * (splat<V>(2) + splat<V>(2) * (r + tail));
  const V minus_one = value - splat<V>(1);
  const Mask<V> small = n == V{};
  // Once e^x has overflowed, x must not take it back to NaN.
  const V linear = limited < x ? limited : x;
  return {value, small ? r + tail : minus_one, small ? tail : minus_one - linear};
}

}  // namespace rlhf
