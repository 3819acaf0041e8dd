// The loss whose terms are its input.
#pragma once

#include "math/loss.h"

namespace rlhf {

struct MaskedReduce {
  static constexpr int kInputs = 1;
  static constexpr int kStats = 0;

  template <class V>
  RLHF_INLINE Term<V> operator()(const V (&in)[kInputs]) const {
    return {in[0], splat<V>(1)};
  }
};

}  // namespace rlhf
