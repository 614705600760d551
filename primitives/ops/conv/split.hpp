// Turns a CUDA kernel's launch into a candidate, with the weight gradient's sum split or not.
//
// A weight gradient has few results and long sums, so its pixels are split over blocks. Each split
// writes a whole FP32 filter to the workspace, and a second kernel adds those in a fixed order. The
// first kernel need not know: it is shown a task whose filter is the first of those copies.
#pragma once

#include <vector>

#include "cuda/kernel.cuh"
#include "ops/conv/implicit_gemm.hpp"
#include "ops/conv/operands.hpp"

namespace cortado::conv {

// A kernel as it was compiled ahead, and how NVRTC finds it when the task has formulas.
template <class Parameters>
struct NamedKernel {
  void (*ahead)(Parameters, ConvOperands);
  const char* header;
  std::string name;  // within cortado::conv, with its template arguments
};

class SplitTask {
 public:
  using Launcher = std::function<void(const ConvOperands&, const Arguments&)>;

  // With one split, which is all that the other passes have, the kernel sees the task itself.
  explicit SplitTask(const ConvTask& task, int64_t splits = 1);

  // What the kernel is to compute. Split s writes `s * stride()` elements further into the filter.
  const ImplicitGemm& gemm() const { return gemm_; }
  int64_t splits() const { return splits_; }
  int64_t stride() const { return splits_ > 1 ? task_.w.count() : 0; }
  // The kernel's least memory traffic.
  double bytes() const { return task_.bytes() + static_cast<double>(workspace_bytes()); }

  // `seconds` is the estimate for the kernel alone. `start(kernel, operands, arguments)` launches
  // it.
  template <class Parameters, class Start>
  Candidate candidate(std::string config, double seconds, const Device& device,
                      const NamedKernel<Parameters>& named, Start start) const {
    std::function<KernelText()> text;
    if (task_.formulas.any()) {
      const FormulaCode code(task_);
      text = [code, named] {
        return code.kernel(named.header, "cortado::conv::" + named.name,
                           sizeof(Parameters) + sizeof(ConvOperands));
      };
      seconds += issue_seconds(code.epilogue.instructions * task_.target().count(), device);
    }
    return candidate(std::move(config), seconds, device, text,
                     [=, architecture = device.architecture]() -> Launcher {
                       const auto kernel =
                           text ? load_as<decltype(named.ahead)>(text(), architecture)
                                : named.ahead;
                       return [=](const ConvOperands& operands, const Arguments& arguments) {
                         start(kernel, operands, arguments);
                       };
                     });
  }
  Candidate candidate(std::string config, double seconds, const Device& device,
                      std::function<KernelText()> text, std::function<Launcher()> build) const;

 private:
  size_t workspace_bytes() const { return splits_ * stride() * sizeof(float); }

  ConvTask task_;
  int64_t splits_;
  ImplicitGemm gemm_;
};

// The most splits that the workspace allows.
int64_t most_splits(const ConvTask& task);

// The split counts worth offering, 1 first, where each split has `blocks` blocks that take `steps`
// steps in all and the device holds `slots` blocks at once.
std::vector<int64_t> split_counts(const ConvTask& task, int64_t blocks, int64_t steps,
                                  int64_t slots);

}  // namespace cortado::conv
