// Each score's advantage over the others in its group. Scores are few, so this is all in float64.
#pragma once

#include "math/whiten.h"

namespace rlhf {

// In the order of SCALES in ops/returns/_groups.py.
enum class GroupScale { kGroup, kBatch, kNone, kCount };

struct GroupArgs {
  int64_t count;
  Operand scores, mask;
  int64_t size;        // Of consecutive groups; or 1, with `ids`.
  Operand ids, order;  // The ids in ascending order, and the score that each belongs to.
  bool leaves_one_out;
  GroupScale scale;
  double eps;
  const Moments* of_ranks;  // Under kBatch: those of each rank's scores.
  int64_t ranks;
  Output advantages;

  // The places, in the sorted order, where a group may begin.
  RLHF_INLINE int64_t starts() const { return count / size; }

  // The group that begins at one of those. It is empty if none does.
  RLHF_INLINE Span group(int64_t start) const {
    if (!ids) return {start * size, (start + 1) * size};
    const int64_t id = ids.integer(start);
    if (start > 0 && ids.integer(start - 1) == id) return {};
    // Strides double while the group lasts, and then halve.
    int64_t last = start, stride = 1;
    const auto goes_on = [&] { return last + stride < count && ids.integer(last + stride) == id; };
    for (; goes_on(); stride *= 2) last += stride;
    for (; stride > 0; stride /= 2) last += goes_on() ? stride : 0;
    return {start, last + 1};
  }

  RLHF_INLINE double divisor(Moments over) const {
    if (scale == GroupScale::kNone) return 1;
    if (scale == GroupScale::kBatch) {
      over = {};
      for (int64_t rank = 0; rank < ranks; ++rank) over = over.merge(of_ranks[rank]);
    }
    return sqrt(at_least(over.m2, 0.0) / at_least(over.count - 1, 1.0)) + eps;
  }

  template <class Team>
  RLHF_INLINE void normalise(Span group, const Team& team) const {
    const auto for_each = [&](auto body) {
      for (int64_t place = group.begin + team.lane; place < group.end; place += team.size) {
        const int64_t i = order ? bounded(order.integer(place), 0, count - 1) : place;
        body(i, !mask || mask.flag(i));
      }
    };
    ShiftedSums<> sums;
    for_each([&](int64_t i, bool keep) { sums.add(keep ? scores.real(i) : 0, keep); });
    const Moments own = team.reduce(sums).moments();
    const double by = divisor(own);
    const double widening = leaves_one_out ? own.count / at_least(own.count - 1, 1.0) : 1;
    // An infinite score spoils its whole group, as a NaN does.
    const double factor = (by == 0 ? 0 : widening / by) + (own.mean - own.mean);
    for_each([&](int64_t i, bool keep) {
      advantages.set(i, keep ? (scores.real(i) - own.mean) * factor : 0);
    });
  }
};

}  // namespace rlhf
