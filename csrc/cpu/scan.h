// The reverse scan along a row: parallel within a vector, serial from one vector to the next.
#pragma once

#include "cpu/tasks.h"

namespace rlhf::RLHF_ISA {

// Makes lane i the map of lanes i and after.
template <int kBy = 1, class Map>
RLHF_INLINE Map scan_lanes(const Map& map) {
  if constexpr (kBy == kLanes<Doubles>) {
    return map;
  } else {
    const Map none = Map::identity();
    return scan_lanes<2 * kBy>(map.merge(
        {shift_down<kBy>(map.scale, none.scale), shift_down<kBy>(map.offset, none.offset)}));
  }
}

// Calls body(a zero of the narrowest vector in which a scan of TD errors is accurate).
// Vectors of under 8 floats stay with float64: they round more often, and SSE2 has no multiply-add.
template <class T, class Body>
RLHF_INLINE auto with_scan_vector(const Discounts& discounts, Body body) {
  if constexpr (sizeof(T) == 4 && kLanes<Floats> >= 8) {
    if (discounts.suit_float32()) return body(Floats{});
  }
  return body(Doubles{});
}

// Where a tile's results go.
template <class T>
struct Results {
  T* advantages;
  T* returns;

  RLHF_INLINE Results from(int i) const { return {advantages + i, returns + i}; }

  RLHF_INLINE void clear(int begin, int end) const {
    for (T* array : {advantages, returns}) RLHF_ISA::clear(array, begin, end);
  }

  template <class AnyStep, class V>
  RLHF_INLINE void set(int i, const AnyStep& step, V carry) const {
    const V advantage = step.advantage(carry);
    store(advantages + i, advantage);
    store(returns + i, step.target(advantage, carry));
  }
};

template <class T>
class ResultBuffers {
 public:
  RLHF_INLINE Results<T> of(const ScanArgs& args, const Tile& tile) {
    return {args.advantages ? args.advantages.as<T>() + tile.first : unwanted_.at,
            args.returns.as<T>() + tile.first};
  }

 private:
  Buffer<T> unwanted_;
};

// Scans `size` steps, where step_at(V{}, i) gives those from i on. Returns the carry that leaves.
template <class StepAt, class AnyResults>
RLHF_INLINE double scan_tile(int size, StepAt step_at, const Discounts discounts, double carry,
                             const AnyResults results) {
  int i = size;
  while (i % kLanes<Doubles> != 0) {
    const auto step = step_at(double{}, --i);
    results.set(i, step, carry);
    carry = step.map(discounts)(carry);
  }
  Doubles carries = splat<Doubles>(carry);
  while (i > 0) {
    i -= kLanes<Doubles>;
    const auto step = step_at(Doubles{}, i);
    const auto map = scan_lanes(step.map(discounts));
    results.set(i, step, shift_down<1>(map(carries), carries));
    // Broadcasting the map, not its result, leaves one multiply-add in the dependency chain.
    carries = decltype(map){broadcast_first(map.scale), broadcast_first(map.offset)}(carries);
  }
  return carries[0];
}

// A `Scanner` holds a thread's buffers, and scans one tile from the carry it is given.
template <class Scanner>
void scan_rows(const ScanArgs& args, Context& context) {
  in_parallel(context, args.rows.count, args.rows.length, [&](int64_t begin, int64_t end) {
    Scanner scanner;
    // Backwards like the scan itself, so that the prefetcher sees one descending stream.
    for (int64_t row = end - 1; row >= begin; --row) {
      const Span span = args.rows.span(row);
      const Discounts discounts = args.discounts(row);
      double carry = args.last_carry(row);
      for (int64_t stop = span.end; stop > span.begin;) {
        const int size = (stop - span.begin - 1) % kTile + 1;
        stop -= size;
        carry = scanner.scan(args, Tile{row, stop, size}, discounts, carry);
      }
    }
  });
}

}  // namespace rlhf::RLHF_ISA
