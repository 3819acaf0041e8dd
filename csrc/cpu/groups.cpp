#include "cpu/ops.h"
#include "cpu/tasks.h"

namespace rlhf::RLHF_ISA {

void group_advantages(const GroupArgs& args, Context& context) {
  in_parallel(context, args.starts(), args.size, [&](int64_t begin, int64_t end) {
    const GroupArgs own = args;  // The compiler then knows that no store changes it.
    for (int64_t start = begin; start < end; ++start) {
      if (const Span group = own.group(start); group.size() > 0) own.normalise(group, Solo{});
    }
  });
}

}  // namespace rlhf::RLHF_ISA
