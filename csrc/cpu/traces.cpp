// vtrace and reverse_scan.
#include "cpu/ops.h"
#include "cpu/scan.h"

namespace rlhf::RLHF_ISA {
namespace {

// A reader holds the buffers of a tile's inputs, and gives scan_tile's `step_at` for it.
template <class T>
struct LinearReader {
  static constexpr int kLine = 64;
  Buffer<T> buffers[2];

  RLHF_INLINE auto steps(const ScanArgs& args, const Tile& tile) {
    const T* terms = tile.read(args.rewards, buffers[0]);
    const T* factors = tile.read(args.step_gammas, buffers[1]);
    return [=](auto lanes, int i) {
      using V = decltype(lanes);
      return LinearStep<V>::of(load<V>(terms + i), load<V>(factors + i));
    };
  }
};

template <class T>
struct TraceReader {
  static constexpr int kLine = 32;  // Its arithmetic outweighs sharing a line of flags.
  Buffer<T> buffers[6];
  Buffer<double> rhos;
  Buffer<uint8_t> flag_buffers[2];

  RLHF_INLINE auto steps(const ScanArgs& args, const Tile& tile) {
    const T* rewards = tile.read(args.rewards, buffers[0]);
    const T* values = tile.read(args.values, buffers[1]);
    const T* next_values = tile.read(args.next_values, buffers[2]);
    const T* gammas = tile.read(args.step_gammas, buffers[3]);
    const T* lams = tile.read(args.step_lams, buffers[4]);
    if (args.log_ratios) {
      // In a loop of their own, the exponentials overlap.
      const T* log_ratios = tile.read(args.log_ratios, buffers[5]);
      for_each_vector<Doubles>(tile.size, [&](auto lanes, int i) {
        store(rhos.at + i, trace_ratio<T>(load<decltype(lanes)>(log_ratios + i)));
      });
    }
    const double* rho = args.log_ratios ? rhos.at : kOnes<double>.at;
    const uint8_t* terminated = tile.read(args.terminated, flag_buffers[0]);
    const uint8_t* truncated = tile.read(args.truncated, flag_buffers[1]);
    return [=, &args](auto lanes, int i) {
      using V = decltype(lanes);
      return TraceStep<V>::of({load<V>(rewards + i), load<V>(values + i), load<V>(next_values + i),
                               load<V>(gammas + i), load<V>(lams + i), load<V>(rho + i),
                               load_flags<V>(terminated + i), load_flags<V>(truncated + i)},
                              args);
    };
  }
};

// The arguments are taken by value: the compiler then knows that no store changes them.
template <class T, class Reader>
class Scanner {
 public:
  // Time is the last axis.
  __attribute__((flatten)) double scan(const ScanArgs args, const Tile& tile,
                                       const Discounts& discounts, double carry) {
    return scan_tile(tile.size, reader_.steps(args, tile), discounts, carry,
                     results_.of(args, tile));
  }

  // Time is an earlier axis, so the lanes are independent.
  __attribute__((flatten)) void scan(const ScanArgs args, const Strip& strip) {
    Buffer<double> carries{};
    for (int64_t t = args.rows.length - 1; t >= 0; --t) {
      const Tile tile = strip.at(t);
      const auto step_at = reader_.steps(args, tile);
      const Results<T> results = results_.of(args, tile);
      for_each_vector<Doubles>(tile.size, [&](auto lanes, int i) {
        const auto step = step_at(lanes, i);
        const auto carry = load<decltype(lanes)>(carries.at + i);
        results.set(i, step, carry);
        store(carries.at + i, step.map({})(carry));
      });
    }
  }

 private:
  Reader reader_;
  ResultBuffers<T> results_;
};

template <template <class> class Reader>
void run(const ScanArgs& args, Context& context) {
  with_compute_type(args.compute, [&](auto zero) {
    using Own = Scanner<decltype(zero), Reader<decltype(zero)>>;
    if (args.rows.columns == 1) return scan_rows<Own>(args, context);
    for_each_strip<Reader<decltype(zero)>::kLine>(context, args.rows, [&](const Strip& strip) {
      Own scanner;
      scanner.scan(args, strip);
    });
  });
}

}  // namespace

void vtrace(const ScanArgs& args, Context& context) { run<TraceReader>(args, context); }
void reverse_scan(const ScanArgs& args, Context& context) { run<LinearReader>(args, context); }

}  // namespace rlhf::RLHF_ISA
