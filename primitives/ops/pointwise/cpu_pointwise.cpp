// Pointwise, Reduce and CheckRange on the CPU.
#include <algorithm>
#include <cmath>

#include "formula/cpu_evaluator.hpp"
#include "ops/common/lines.hpp"
#include "ops/pointwise/engines.hpp"
#include "plan/streaming.hpp"
#include "runtime/parallel.hpp"

namespace cortado::pointwise {
namespace {

constexpr int64_t kBlocksPerThread = 16;  // fewer are not worth waking a thread for
// Long sums are cut into about this many parts whatever the thread count, so that it changes no
// bit.
constexpr int64_t kParts = 32;

CORTADO_VECTORIZED void accumulate(Reduction reduction, int64_t n, const float* terms,
                                   double* __restrict totals) {
  if (reduction == Reduction::sum) {
    for (int64_t i = 0; i < n; ++i) totals[i] += terms[i];
  } else {
    for (int64_t i = 0; i < n; ++i) {
      const double term = terms[i];
      totals[i] = term > totals[i] || term != term ? term : totals[i];
    }
  }
}

// A group is the blocks that feed one run of outputs; a task is one part of a group.
class Reducer {
 public:
  explicit Reducer(const Reduce& problem)
      : p_(problem),
        nest_(problem),
        blocking_(nest_),
        along_outputs_(nest_.vector_loop < nest_.kept),
        width_(along_outputs_ ? blocking_.extents[blocking_.column_loop] : 1),
        groups_(product({blocking_.counts.begin(), blocking_.counts.begin() + nest_.kept})),
        group_blocks_(blocking_.blocks() / groups_),
        parts_(std::max<int64_t>(1, std::min(kParts / groups_, group_blocks_ / kBlocksPerThread))) {
  }

  void operator()(const Arguments& args) const {
    std::vector<double> partials(parts_ > 1 ? groups_ * parts_ * width_ : 0);
    const int64_t grain = ceil_div(kBlocksPerThread, group_blocks_ / parts_ + 1);
    parallel_for(groups_ * parts_, grain, [&](int64_t first, int64_t end) {
      Evaluator evaluator(nest_, blocking_, args);
      std::vector<double> totals;
      for (int64_t task = first; task < end; ++task) {
        run_task(evaluator, task, totals);
        if (parts_ > 1) {
          std::copy_n(totals.data(), width_, &partials[task * width_]);
        } else {
          store(evaluator, task, totals.data());
        }
      }
    });
    if (parts_ == 1) return;
    Evaluator evaluator(nest_, blocking_, args);
    for (int64_t group = 0; group < groups_; ++group) {
      double* totals = &partials[group * parts_ * width_];
      fold(totals, parts_ * width_, width_);
      store(evaluator, group, totals);
    }
  }

 private:
  // Merges rows of `width` totals into the first.
  void fold(double* totals, int64_t count, int64_t width) const {
    for (int64_t row = width; row + width <= count; row += width) {
      for (int64_t i = 0; i < width; ++i) {
        const double term = totals[row + i];
        if (p_.reduction == Reduction::sum) {
          totals[i] += term;
        } else if (term > totals[i] || std::isnan(term)) {
          totals[i] = term;
        }
      }
    }
  }

  void run_task(Evaluator& evaluator, int64_t task, std::vector<double>& totals) const {
    totals.assign(product(blocking_.extents), p_.reduction == Reduction::sum ? 0 : -HUGE_VAL);
    const int64_t start = task / parts_ * group_blocks_;
    const int64_t part = task % parts_;
    const int64_t end = start + group_blocks_ * (part + 1) / parts_;
    for (int64_t block = start + group_blocks_ * part / parts_; block < end; ++block) {
      evaluator.move_to(block);
      accumulate(p_.reduction, evaluator.rows() * evaluator.columns(), evaluator.evaluate(),
                 totals.data());
    }
    if (group_blocks_ > 0)
      fold(totals.data(), totals.size(), along_outputs_ ? evaluator.columns() : 1);
  }

  void store(Evaluator& evaluator, int64_t group, const double* totals) const {
    evaluator.move_to(group * std::max<int64_t>(group_blocks_, 1));
    const int64_t n = along_outputs_ ? evaluator.columns() : 1;
    const int64_t step = nest_.cursors[0].strides[blocking_.column_loop];
    float y[Blocking::kElements];
    if (p_.beta != 0) to_floats(p_.y.type, evaluator.address(0), step, y, n);
    for (int64_t i = 0; i < n; ++i)
      y[i] = p_.alpha * totals[i] + (p_.beta != 0 ? p_.beta * y[i] : 0);
    from_floats(p_.y.type, y, evaluator.address(0), step, n);
  }

  Reduce p_;
  LoopNest nest_;
  Blocking blocking_;
  bool along_outputs_;  // whether a block's columns are different outputs
  int64_t width_;       // outputs in a group
  int64_t groups_;
  int64_t group_blocks_;
  int64_t parts_;
};

void run_check_range(const CheckRange& p, const Arguments& args) {
  const Tensor tensor = with_an_axis(p.values);
  const Lines values(args, tensor, tensor.rank() - 1);
  const RangeRule rule(p);
  std::vector<float> scratch(values.length);
  for (int64_t line = 0; line < values.count; ++line) {
    const float* x = values.read(line, 1, scratch.data());
    for (int64_t i = 0; i < values.length; ++i) {
      if (rule.passes(x[i])) continue;
      return rule.report(args.data<int32_t>(p.status), p.status.strides[0],
                         *args.data<int32_t>(p.step), line * values.length + i, x[i]);
    }
  }
}

}  // namespace

Offer cpu_pointwise(const Pointwise& p, const Device& device) {
  const LoopNest nest(p);
  return offer(streaming_seconds(p, device),
               [nest, blocking = Blocking(nest)](const Arguments& args) {
                 parallel_for(blocking.blocks(), kBlocksPerThread, [&](int64_t first, int64_t end) {
                   Evaluator evaluator(nest, blocking, args);
                   for (int64_t block = first; block < end; ++block) {
                     evaluator.move_to(block);
                     evaluator.assign();
                   }
                 });
               });
}

Offer cpu_reduce(const Reduce& p, const Device& device) {
  return offer(streaming_seconds(p, device), Reducer(p));
}

// One pass for each reduction, and last the outputs, which may overwrite what those read.
Offer cpu_region(const Region& p, const Device& device) {
  std::vector<Candidate> passes;
  passes.reserve(p.reductions.size() + 1);
  for (const Reduce& reduce : p.reductions)
    passes.push_back(cpu_reduce(reduce, device).candidates[0]);
  if (!p.outputs.empty()) passes.push_back(cpu_pointwise({p.outputs}, device).candidates[0]);
  double seconds = 0;
  std::vector<Kernel> kernels;
  for (const Candidate& pass : passes) {
    seconds += pass.seconds;
    kernels.push_back(pass.build());
  }
  return offer(seconds, [kernels](const Arguments& args) {
    for (const Kernel& kernel : kernels) kernel(args);
  });
}

Offer cpu_check_range(const CheckRange& p, const Device& device) {
  return offer_streaming(p, device, run_check_range, 0.2);
}

}  // namespace cortado::pointwise
