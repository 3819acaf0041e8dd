// vtrace, reverse_scan, and its backward.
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

// Takes one step in each of `size` columns.
template <class T, class StepAt>
RLHF_INLINE void advance(int size, Buffer<double>& carries, const Results<T> results,
                         StepAt step_at) {
  for_each_vector<Doubles>(size, [&](auto lanes, int i) {
    const auto step = step_at(lanes, i);
    const auto carry = load<decltype(lanes)>(carries.at + i);
    results.set(i, step, carry);
    store(carries.at + i, step.map({})(carry));
  });
}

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
      advance(tile.size, carries, results_.of(args, tile), reader_.steps(args, tile));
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

// The backward of reverse_scan, which goes from the first step to the last.
template <class T>
class Adjoint {
 public:
  explicit Adjoint(const ScanArgs& args) : args_(args) {}

  // Time is the last axis. `scan_tile` sees each tile in a mirror.
  __attribute__((flatten)) void scan(int64_t row) {
    const Span span = args_.rows.span(row);
    double carry = 0;
    for_each_tile(row, span, [&](const Tile& tile) {
      const Inputs inputs = read(tile, tile.size - (tile.first + tile.size == span.end));
      const auto step_at = [&](auto lanes, int i) {
        using V = decltype(lanes);
        return inputs.step(
            [&](const T* x) { return reversed(load<V>(x + mirror<V>(tile.size, i))); });
      };
      carry =
          scan_tile(tile.size, step_at, {}, carry, Mirrored{results_.of(args_, tile), tile.size});
    });
  }

  __attribute__((flatten)) void scan(const Strip& strip) {
    Buffer<double> carries{};
    for (int64_t t = 0; t < args_.rows.length; ++t) {
      const Tile tile = strip.at(t);
      const Inputs inputs = read(tile, t + 1 < args_.rows.length ? tile.size : 0);
      advance(tile.size, carries, results_.of(args_, tile), [&](auto lanes, int i) {
        return inputs.step([&](const T* x) { return load<decltype(lanes)>(x + i); });
      });
    }
  }

 private:
  template <class V>
  static RLHF_INLINE int mirror(int size, int i) {
    return size - i - kLanes<V>;
  }

  struct Inputs {
    const T *upstream, *factors, *next_z;

    template <class Load>
    RLHF_INLINE auto step(Load from) const {
      return AdjointStep<decltype(from(factors))>::of(from(upstream), from(factors), from(next_z));
    }
  };

  struct Mirrored {
    Results<T> results;
    int size;

    template <class V>
    RLHF_INLINE void set(int i, const AdjointStep<V>& step, V carry) const {
      store(results.advantages + mirror<V>(size, i), reversed(step.advantage(carry)));
      store(results.returns + mirror<V>(size, i), reversed(step.target(V{}, carry)));
    }
  };

  // Only the first `followed` tokens have a next step.
  RLHF_INLINE Inputs read(const Tile& tile, int followed) {
    const Tile next{tile.row, tile.first, followed, tile.size};
    return {tile.read(args_.rewards, buffers_[0]), tile.read(args_.step_gammas, buffers_[1]),
            followed ? next.read(args_.next_values, buffers_[2]) : kZeros<T>.at};
  }

  const ScanArgs args_;
  Buffer<T> buffers_[3];
  ResultBuffers<T> results_;
};

}  // namespace

void reverse_scan_backward(const ScanArgs& args, Context& context) {
  with_compute_type(args.compute, [&](auto zero) {
    using Own = Adjoint<decltype(zero)>;
    if (args.rows.columns > 1) {
      return for_each_strip(context, args.rows, [&](const Strip& strip) { Own(args).scan(strip); });
    }
    in_parallel(context, args.rows.count, args.rows.length, [&](int64_t begin, int64_t end) {
      Own own(args);
      for (int64_t row = begin; row < end; ++row) own.scan(row);
    });
  });
}

void vtrace(const ScanArgs& args, Context& context) { run<TraceReader>(args, context); }
void reverse_scan(const ScanArgs& args, Context& context) { run<LinearReader>(args, context); }

}  // namespace rlhf::RLHF_ISA
