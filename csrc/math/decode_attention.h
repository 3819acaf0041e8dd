// Attention for one new token a row, over a prefix that rows may share and a tail of the row's own.
//
// All keys and values lie in one pool of nodes. A prefix is a list of nodes, so prompts that begin
// alike share their first ones, and a tail is a range of them. Neighbouring rows with the same
// prefix form a team, whose queries meet each of its keys in one read. The softmax is online, so
// the prefix's and the tail's results merge (Juravsky et al. 2024, "Hydragen").
#pragma once

#include "math/vocabulary.h"

namespace rlhf {

// The widest head, and the most queries in a team.
constexpr int kWidestHead = 256;
constexpr int kTeamQueries = 32;

// [heads, nodes, width]
struct Pool {
  Operand data;
  int width;
};

// The positions of a row's keys within its prefix or its tail, and how to find their nodes.
struct Segment {
  const int32_t* nodes;  // Null for a tail.
  int64_t first_node;
  int length;
};

struct DecodeAttentionArgs {
  int64_t rows, nodes, prefixes;
  int key_heads, group;  // A key head has `group` query heads.
  int longest_prefix, longest_tail;
  Operand queries;  // [rows, key_heads * group, keys.width]
  Pool keys, values;
  const int32_t* prefix_nodes;  // [prefixes, longest_prefix]
  const int32_t* extents;       // [rows, 4]: prefix, its length, the tail's first node, its length.
  Operand firsts;               // [rows], optional: the first position that a window lets it see.
  Operand sinks;                // [key_heads * group], optional: a logit with no value.
  float scale;
  float softcap;  // Or 0.
  Output output;  // [rows, key_heads * group, values.width]

  // The tables are on the device, so nothing in them is trusted to be in bounds.
  RLHF_INLINE Segment prefix(int64_t row) const {
    const int32_t* own = extents + 4 * row;
    const int32_t* list = prefix_nodes + bounded(own[0], 0, prefixes - 1) * longest_prefix;
    return {list, 0, static_cast<int>(bounded(own[1], 0, longest_prefix))};
  }

  RLHF_INLINE Segment tail(int64_t row) const {
    const int32_t* own = extents + 4 * row;
    return {nullptr, own[2], static_cast<int>(bounded(own[3], 0, longest_tail))};
  }

  // Where the key or value at a position of the segment starts in its pool.
  RLHF_INLINE int64_t offset(const Pool& pool, int head, const Segment& segment, int at) const {
    const int64_t node = segment.nodes ? segment.nodes[at] : segment.first_node + at;
    return (head * nodes + bounded(node, 0, nodes - 1)) * pool.width;
  }

  // The first position of the segment that the row sees.
  RLHF_INLINE int first_seen(int64_t row, const Segment& segment) const {
    if (!firsts) return 0;
    const int before = segment.nodes ? 0 : prefix(row).length;
    return bounded(firsts.integer(row) - before, 0, segment.length);
  }

  // A team never crosses a multiple of this many rows, so a row finds its team by looking nearby.
  RLHF_INLINE int team_rows(int queries) const {
    int count = 1;
    while (2 * count * group <= queries) count *= 2;
    return count;
  }

  RLHF_INLINE bool joins_row_before(int64_t row, int team_rows) const {
    const int32_t* own = extents + 4 * row;
    return row % team_rows != 0 && own[0] == own[-4] && own[1] == own[-3];
  }

  // The row after the last of the team that `leader` starts.
  RLHF_INLINE int64_t team_end(int64_t leader, int team_rows) const {
    int64_t end = leader + 1;
    while (end < rows && joins_row_before(end, team_rows)) ++end;
    return end;
  }

  template <class V>
  RLHF_INLINE V logit(V product) const {
    const V scaled = product * splat<V>(scale);
    return softcap == 0 ? scaled : splat<V>(softcap) * capped(scaled, splat<V>(1 / softcap));
  }
};

// The softmax of a query's logits so far. Its weighted sum of values is kept beside it.
struct RunningSoftmax {
  float max = -FLT_MAX, sum = 0;

  // Centres on `seen` if that is larger, and returns the factor that the sums shrink by.
  RLHF_INLINE float raise(float seen) {
    const float raised = at_least(max, seen), factor = exp_scaled(max - raised, 1.0f);
    max = raised, sum *= factor;
    return factor;
  }

  // What turns the weighted sum into the result. A row that sees no key gets 0.
  RLHF_INLINE float normalizer(const Operand& sinks, int head) const {
    if (!sinks) return sum == 0 ? 0 : 1 / sum;
    const float sink = sinks.real(head);
    RunningSoftmax with_sink = *this;
    const float factor = with_sink.raise(sink);
    return factor / (with_sink.sum + exp_scaled(sink - with_sink.max, 1.0f));
  }
};

}  // namespace rlhf
