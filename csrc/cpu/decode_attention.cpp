// Attention for one new token a row. A task is one key head of a few neighbouring rows.
#include "cpu/ops.h"
#include "cpu/products.h"
#include "cpu/tasks.h"

namespace rlhf::RLHF_ISA {
namespace {

// Keys that are taken at once. They stay in L1 while a team's queries meet them.
constexpr int kKeys = kMostMixed;

// The queries of one team for one key head, or some of them if one row has more than a team holds.
template <class Stored>
class Team {
 public:
  // `heads` are among the key head's group.
  Team(const DecodeAttentionArgs& args, int key_head, Span rows, Span heads)
      : args_(args), key_head_(key_head), rows_(rows), heads_(heads) {}

  void run() {
    const int each = heads_.size(), count = rows_.size() * each;
    for (int i = 0; i < count; ++i) {
      convert(args_.queries, index_of(i) * args_.keys.width, args_.keys.width, queries()[i]);
    }
    memset(sums_, 0, count * args_.values.width * sizeof(float));
    attend(args_.prefix(rows_.begin), 0, count);
    for (int i = 0; i < count; i += each) attend(args_.tail(row_of(i)), i, each);
    for (int i = 0; i < count; ++i) {
      scale(i, softmaxes_[i].normalizer(args_.sinks, head_of(i)));
      convert(sums()[i], args_.values.width, args_.output, index_of(i) * args_.values.width);
    }
  }

 private:
  int64_t row_of(int query) const { return rows_.begin + query / heads_.size(); }
  int head_of(int query) const {
    return key_head_ * args_.group + heads_.begin + query % heads_.size();
  }
  int64_t index_of(int query) const {
    return row_of(query) * args_.key_heads * args_.group + head_of(query);
  }
  Strided<float> queries() { return {queries_, args_.keys.width}; }
  Strided<float> sums() { return {sums_, args_.values.width}; }

  void scale(int query, float factor) {
    for (int i = 0; i < args_.values.width; ++i) sums()[query][i] *= factor;
  }

  // Lets `count` queries from `first` on meet the segment's keys.
  void attend(const Segment& segment, int first, int count) {
    int seen_from[kTeamQueries], earliest = segment.length;
    for (int i = 0; i < count; ++i) {
      seen_from[i] = args_.first_seen(row_of(first + i), segment);
      earliest = lesser(earliest, seen_from[i]);
    }
    // Cut at fixed positions, so that a row's bits do not depend on its team.
    for (int at = earliest / kKeys * kKeys; at < segment.length; at += kKeys) {
      const int size = lesser(kKeys, segment.length - at);
      const Stored *keys[kKeys], *values[kKeys];
      for (int k = 0; k < size; ++k) {
        keys[k] = vector_of(args_.keys, segment, at + k);
        values[k] = vector_of(args_.values, segment, at + k);
      }
      // Nodes mostly follow each other, so this fetches the values while the keys are multiplied.
      const int64_t steps = ceil_div(count, kTileRows) * args_.keys.width / kLanes<Floats>;
      const int64_t bytes = kTileWidth * args_.values.width * sizeof(Stored);
      const Prefetcher ahead{reinterpret_cast<const char*>(values[0]), bytes / greater(steps, 1)};
      dots({weights_[0], kKeys}, {queries()[first], args_.keys.width}, count, keys, size,
           args_.keys.width, ahead);
      for (int i = 0; i < count; ++i) weigh(weights_[i], first + i, seen_from[i] - at, size);
      const int64_t to_next_keys = keys[size - 1] + args_.keys.width - values[0];
      mix(sums().from(first), {weights_[0], kKeys}, count, values, size, args_.values.width,
          at + kKeys < segment.length ? to_next_keys : 0);
    }
  }

  const Stored* vector_of(const Pool& pool, const Segment& segment, int at) const {
    return pool.data.as<Stored>() + args_.offset(pool, key_head_, segment, at);
  }

  // Turns a query's products into its weights. It sees those from `begin` to `end`.
  void weigh(float* products, int query, int begin, int end) {
    Floats logits[kKeys / kLanes<Floats>], largest = splat<Floats>(-INFINITY), total{};
    for (int i = 0; i < kKeys / kLanes<Floats>; ++i) {
      const Floats at = lane_numbers<Floats>() + splat<Floats>(i * kLanes<Floats>);
      const Mask<Floats> seen = (at >= splat<Floats>(begin)) & (at < splat<Floats>(end));
      const Floats logit = args_.logit(load<Floats>(products + i * kLanes<Floats>));
      logits[i] = seen ? logit : splat<Floats>(-INFINITY);
      largest = at_least(largest, logits[i]);
    }
    RunningSoftmax& softmax = softmaxes_[query];
    if (const float max = max_lanes(largest); max > softmax.max) scale(query, softmax.raise(max));
    for (int i = 0; i < kKeys / kLanes<Floats>; ++i) {
      const Floats weight = exp_floored(floored(logits[i] - splat<Floats>(softmax.max)));
      store(products + i * kLanes<Floats>, weight);
      total += weight;
    }
    softmax.sum += sum_lanes(total);
  }

  const DecodeAttentionArgs& args_;
  const int key_head_;
  const Span rows_, heads_;
  RunningSoftmax softmaxes_[kTeamQueries];
  alignas(64) float queries_[kTeamQueries * kWidestHead];
  alignas(64) float sums_[kTeamQueries * kWidestHead];
  alignas(64) float weights_[kTeamQueries][kKeys] = {};
};

template <class Stored>
void run_task(const DecodeAttentionArgs& args, int key_head, Span rows, int team_rows) {
  for (int64_t leader = rows.begin, end; leader < rows.end; leader = end) {
    end = args.team_end(leader, team_rows);
    for (int head = 0; head < args.group; head += kTeamQueries) {
      const Span heads{head, lesser(head + kTeamQueries, args.group)};
      Team<Stored>(args, key_head, {leader, end}, heads).run();
    }
  }
}

}  // namespace

void decode_attention(const DecodeAttentionArgs& args, Context& context) {
  const int team_rows = args.team_rows(kTeamQueries);
  const int64_t teams = ceil_div(args.rows, team_rows);
  const int64_t work = lesser(team_rows, args.rows) * args.group * args.keys.width / 4 *
                       (args.longest_prefix + args.longest_tail);
  with_storage(args.keys.data, [&]<class Stored>(const Stored*) {
    in_parallel(context, args.key_heads * teams, work, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t first = task % teams * team_rows;
        run_task<Stored>(args, task / teams, {first, lesser(first + team_rows, args.rows)},
                         team_rows);
      }
    });
  });
}

}  // namespace rlhf::RLHF_ISA
