// A linear layer on a few rows. It reads each weight from memory once, in the type that it is
// stored in, and fetches the next weights while it multiplies by the present ones.
#include "cpu/ops.h"
#include "cpu/products.h"
#include "cpu/tasks.h"

namespace rlhf::RLHF_ISA {
namespace {

// Rows that meet the weights together. Their inputs and results should stay in L2.
constexpr int64_t kRowsAtOnce = 64;
// A task's columns, if the weight has a row for each.
constexpr int kPanel = 24;
// If it is transposed: the most columns and the rows of the weight that are taken at once.
constexpr int kStripe = 768, kDepthAtOnce = 32;

class Layer {
 public:
  Layer(const FewRowsArgs& args, Context& context) : args_(args), context_(context) {
    // A stride that is no multiple of a page keeps the rows in different sets of the cache.
    constexpr int64_t kLine = 16;
    const int64_t stride = (ceil_div(args.depth, kLine) | 1) * kLine;
    float* inputs = context.scratch<float>(args.rows * stride);
    for (int64_t row = 0; row < args.rows; ++row) {
      convert(args.inputs, row * args.depth, args.depth, inputs + row * stride);
    }
    inputs_ = {inputs, stride};
  }

  template <class Stored>
  void by_dots(const Stored* weight) const {
    for_each_block(
        kPanel,
        [&](Span rows, Span columns) {
          const Stored* vectors[kPanel];
          for (int j = 0; j < columns.size(); ++j)
            vectors[j] = weight + (columns.begin + j) * args_.depth;
          // The next panel's bytes, spread over this one's steps.
          const int64_t step = ceil_div(kTileWidth * kLanes<Floats> * sizeof(Stored),
                                        ceil_div(rows.size(), kTileRows));
          const Prefetcher ahead{reinterpret_cast<const char*>(weight + columns.end * args_.depth),
                                 step};
          float sums[kRowsAtOnce * kPanel];
          dots({sums, kPanel}, inputs_.from(rows.begin), rows.size(), vectors, columns.size(),
               args_.depth, ahead);
          finish({sums, kPanel}, rows, columns);
        },
        1);
  }

  template <class Stored>
  void by_mixing(const Stored* weight) const {
    constexpr int kUnit = kTileWidth * kLanes<Floats> * 2;
    float* all_sums = context_.scratch<float>(args_.rows * args_.columns);
    for_each_block(
        kUnit,
        [&](Span rows, Span columns) {
          const Strided<float> sums{
              all_sums + columns.begin * args_.rows + rows.begin * columns.size(), columns.size()};
          memset(sums.data, 0, rows.size() * columns.size() * sizeof(float));
          for (int64_t k = 0; k < args_.depth; k += kDepthAtOnce) {
            const int count = lesser(kDepthAtOnce, args_.depth - k);
            const Stored* vectors[kDepthAtOnce];
            for (int i = 0; i < count; ++i)
              vectors[i] = weight + (k + i) * args_.columns + columns.begin;
            mix(sums, inputs_.from(rows.begin, k), rows.size(), vectors, count, columns.size(),
                kDepthAtOnce * args_.columns);
          }
          finish(sums, rows, columns);
        },
        kStripe / kUnit);
  }

 private:
  // Calls body(rows, columns) over the results. Threads divide the columns in units of `unit`, of
  // which a call gets up to `most_units`.
  template <class Body>
  void for_each_block(int unit, Body body, int most_units) const {
    const int64_t work = unit * args_.depth * ceil_div(args_.rows, kTileRows) / kLanes<Floats>;
    in_parallel(context_, ceil_div(args_.columns, unit), work, [&](int64_t begin, int64_t end) {
      for (int64_t row = 0; row < args_.rows; row += kRowsAtOnce) {
        for (int64_t i = begin; i < end; i += most_units) {
          body(Span{row, lesser(row + kRowsAtOnce, args_.rows)},
               Span{i * unit, lesser(lesser(i + most_units, end) * unit, args_.columns)});
        }
      }
    });
  }

  // Adds the bias, and stores the sums in the result's type.
  void finish(Strided<float> sums, Span rows, Span columns) const {
    float bias[kStripe];
    if (args_.bias) convert(args_.bias, columns.begin, columns.size(), bias);
    for (int64_t i = 0; i < rows.size(); ++i) {
      for (int64_t j = 0; args_.bias && j < columns.size(); ++j) sums[i][j] += bias[j];
      convert(sums[i], columns.size(), args_.output,
              (rows.begin + i) * args_.columns + columns.begin);
    }
  }

  const FewRowsArgs& args_;
  Context& context_;
  Strided<const float> inputs_;
};

}  // namespace

void few_rows_linear(const FewRowsArgs& args, Context& context) {
  const Layer layer(args, context);
  with_storage(args.weight, [&](const auto* weight) {
    args.is_transposed ? layer.by_mixing(weight) : layer.by_dots(weight);
  });
}

}  // namespace rlhf::RLHF_ISA
