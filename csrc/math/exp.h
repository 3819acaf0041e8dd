// The exponential and its kin, for scalars and vectors alike.
#pragma once

#include "math/lanes.h"

namespace rlhf {

// With the two differences from it that cancel near 0.
template <class V>
struct Exponential {
  V value;      // e^x
  V minus_one;  // e^x - 1
  V excess;     // e^x - 1 - x, never negative
};

// 1/k! + r/(k+1)! + ... up to the term in 1/kLast!. Two terms at a time on a CPU, whose loops
// wait on the chain of multiply-adds, and one on a GPU, which pays for their number.
template <int k, int kLast, int64_t kFactorial, class V>
RLHF_INLINE V taylor_tail(V r) {
  const V first = splat<V>(1.0 / kFactorial);
  if constexpr (k == kLast) {
    return first;
  } else if constexpr (kOnDevice) {
    return fma(r, taylor_tail<k + 1, kLast, kFactorial*(k + 1)>(r), first);
  } else {
    const V pair = first + r * splat<V>(1.0 / (kFactorial * (k + 1)));
    if constexpr (k + 1 == kLast) {
      return pair;
    } else {
      return pair + (r * r) * taylor_tail<k + 2, kLast, kFactorial*(k + 1) * (k + 2)>(r);
    }
  }
}

template <class V>
constexpr bool kIsDouble = sizeof(Lane<V>) == 8;
template <class V>
constexpr int kMantissaBits = kIsDouble<V> ? 52 : 23;

// e^x = 2^n e^r, with |r| <= ln(2) / 2.
template <class V>
struct Reduced {
  V r;
  V power;  // 2^(n - kLower); 0 if that is just below the normal numbers.
};

template <int kLower, class V>
RLHF_INLINE Reduced<V> reduce_exponent(V x) {
  // ln 2 in two pieces, the first short enough for its product with n to be exact.
  constexpr double kLn2High = kIsDouble<V> ? 0x1.62e42feep-1 : 0x1.62e4p-1;
  constexpr double kLn2Low = kIsDouble<V> ? 0x1.a39ef35793c76p-33 : 0x1.7f7d1cf79abcap-20;
  // Adding this rounds to an integer, and leaves the power's biased exponent in the low bits.
  constexpr double kRound = (kIsDouble<V> ? 0x1.8p52 + 1023 : 0x1.8p23 + 127) - kLower;

  const V rounded = x * splat<V>(M_LOG2E) + splat<V>(kRound);
  const V n = rounded - splat<V>(kRound);
  return {x - n * splat<V>(kLn2High) - n * splat<V>(kLn2Low),
          bit_cast<V>(bit_cast<typename LaneTraits<V>::Bits>(rounded) << kMantissaBits<V>)};
}

// The differences are taken from the series' first two terms, before the rest is added. Where n is
// 0 that is exact, so nothing cancels. `linear` stands for x in the excess.
// With kHalved all is halved until the end, as 2^n itself would overflow before e^x does.
template <bool kHalved, class V>
RLHF_INLINE Exponential<V> exponential_in_range(V x, V linear) {
  const auto [r, power] = reduce_exponent<kHalved>(x);
  const V unit = splat<V>(kHalved ? 0.5 : 1);
  const V factor = power * (r * r), series = taylor_tail<2, (kIsDouble<V> ? 14 : 7), 2>(r);
  const auto with_rest = [&](V first_terms) {
    return splat<V>(kHalved ? 2 : 1) * (first_terms + factor * series);
  };

  const V minus_one = (power - unit) + power * r;
  return {with_rest(power + power * r), with_rest(minus_one), with_rest(minus_one - unit * linear)};
}

// Overflows to infinity; stops at the smallest normal numbers.
template <class V>
RLHF_INLINE Exponential<V> exponential(V x) {
  const V limited = kIsDouble<V> ? clamp(x, -707, 710) : clamp(x, -86, 89);
  // Once e^x has overflowed, x must not take it back to NaN.
  return exponential_in_range<true>(limited, at_most(x, limited));
}

// tanh |x| = -m / (2 + m) with m = e^(-2 |x|) - 1, which is accurate at both ends.
template <class V>
RLHF_INLINE V hyperbolic_tangent(V x) {
  const Mask<V> negative = x < V{};
  const V m = exponential(splat<V>(2) * (negative ? x : -x)).minus_one;
  return (negative ? m : -m) / (splat<V>(2) + m);
}

// log x for a normal x above 0. Near 1 it is taken from `minus_one`, x - 1, which has more digits.
template <class V>
RLHF_INLINE V logarithm(V x, V minus_one) {
  using Bits = typename LaneTraits<V>::Bits;
  // x = 2^n (1 + r), with 1 + r between sqrt(1/2) and sqrt(2).
  const Bits sign_and_exponent = bit_cast<Bits>(splat<V>(-INFINITY));
  const Bits power = (bit_cast<Bits>(x) - bit_cast<Bits>(splat<V>(M_SQRT1_2))) & sign_and_exponent;
  const V round = splat<V>(kIsDouble<V> ? 0x1.8p52 : 0x1.8p23);
  const V n = bit_cast<V>(bit_cast<Bits>(round) + (power >> kMantissaBits<V>)) - round;
  const V r = n == V{} ? minus_one : bit_cast<V>(bit_cast<Bits>(x) - power) - splat<V>(1);
  // log(1 + r) = 2 (s + s^3 / 3 + ...)
  const V s = r / (splat<V>(2) + r);
  V series{};
  RLHF_UNROLL
  for (int k = kIsDouble<V> ? 21 : 9; k > 0; k -= 2) series = series * (s * s) + splat<V>(2.0 / k);
  return n * splat<V>(M_LN2) + s * series + (x - x);  // The last term passes a NaN on.
}

// A finite number whose exp_floored is exactly 0.
template <class V>
constexpr double kFloor = kIsDouble<V> ? -709.1 : -88;

// Raises x to kFloor, so that x e^x is 0 at -infinity.
template <class V>
RLHF_INLINE V floored(V x) {
  return at_least(x, opaque(splat<V>(kFloor<V>)));
}

#ifdef __CUDA_ARCH__
// 2^x in one instruction. It is exactly 1 at 0, and 0 below the normal numbers.
__device__ __forceinline__ float power_of_two(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}
#endif

// e^x for a floored x of at most 0: the inner loop of a softmax. It is exactly 1 at 0.
// A kDegree shortens the series.
template <int kDegree = 0, class V>
RLHF_INLINE V exp_floored(V x) {
#ifdef __CUDA_ARCH__
  if constexpr (!kIsDouble<V>) {
    return power_of_two(x * static_cast<float>(M_LOG2E));
  } else
#endif
  {
    const Reduced<V> reduced = reduce_exponent<0>(x);
    constexpr int kFull = kIsDouble<V> ? 13 : 6;
    return reduced.power * taylor_tail<0, (kDegree ? kDegree : kFull), 1>(reduced.r);
  }
}

// e^x alone, for any x. It stops a little short of overflow.
template <int kDegree = 0, class V>
RLHF_INLINE V exp_saturating(V x) {
  return exp_floored<kDegree>(clamp(x, kFloor<V>, kIsDouble<V> ? 709 : 88));
}

// e^(x * scale) for any x of at most 0. A GPU needs no floor, and folds the base into the scale.
template <class V>
RLHF_INLINE V exp_scaled(V x, V scale) {
#ifdef __CUDA_ARCH__
  if constexpr (!kIsDouble<V>) {
    return power_of_two(x * (scale * static_cast<float>(M_LOG2E)));
  } else
#endif
  {
    return exp_floored(floored(x * scale));
  }
}

template <class V>
struct Decayed {
  V x;      // Floored, so that its product with `power` is 0 at -infinity.
  V power;  // e^(x * scale)
};

// For any x of at most 0. Flooring before scaling leaves a GPU one multiplication.
template <class V>
RLHF_INLINE Decayed<V> decayed(V x, V scale) {
  x = at_least(x, splat<V>(kFloor<V>) / scale);
  return {x, kOnDevice && !kIsDouble<V> ? exp_scaled(x, scale) : exp_floored(x * scale)};
}

}  // namespace rlhf
