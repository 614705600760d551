// Formulas on the GPU: each Pointwise, Reduce or Region is compiled into a kernel of its own.
#include "cuda/kernel.cuh"
#include "formula/kernel_source.hpp"
#include "ops/pointwise/engines.hpp"

namespace cortado::pointwise {
namespace {

Kernel build(const KernelSource& source, int architecture) {
  const Launch how{.grid = static_cast<unsigned>(source.blocks),
                   .block = static_cast<unsigned>(source.threads),
                   .early = true};
  return [how, kernel = load_kernel(source, architecture), tensors = source.tensors,
          numbers = source.numbers](const Arguments& args) {
    std::vector<int64_t> words;
    words.reserve(tensors.size() + 2 + numbers.size());
    for (const Tensor& tensor : tensors)
      words.push_back(reinterpret_cast<intptr_t>(args.data(tensor)));
    words.push_back(reinterpret_cast<intptr_t>(args.workspace));
    words.push_back(reinterpret_cast<intptr_t>(stream_counters(args.stream)));
    words.insert(words.end(), numbers.begin(), numbers.end());
    void* parameter = words.data();
    launch_untyped(kernel, how, args.stream, &parameter);
  };
}

Candidate candidate(double bytes, const Device& device, const KernelSource& source,
                    std::string config) {
  constexpr double kMergeSeconds = 1.5e-6;
  const double moving = bytes / (device.bytes_per_second * source.efficiency);
  return {
      .config = std::move(config),
      .seconds = kLaunchSeconds + overlapped(moving, issue_seconds(source.instructions, device)) +
                 (source.workspace_bytes > 0 ? kMergeSeconds : 0),
      .workspace_bytes = source.workspace_bytes,
      .build = [source, architecture = device.architecture] { return build(source, architecture); },
      .text = [text = KernelText(source)] { return text; }};
}

}  // namespace

Offer generated_region(const Region& p, const Device& device) {
  const double bytes = Problem(p).bytes();
  const KernelSource split = generate(p, device);
  if (split.workspace_bytes == 0)
    return {{candidate(bytes, device, split, p.reductions.empty() ? "" : "whole")}};
  return {{candidate(bytes, device, generate(p, device, false), "whole"),
           candidate(bytes, device, split, "split")}};
}

Offer generated_pointwise(const Pointwise& p, const Device& device) {
  return generated_region({.outputs = p.outputs}, device);
}

Offer generated_reduce(const Reduce& p, const Device& device) {
  return generated_region({.reductions = {p}}, device);
}

}  // namespace cortado::pointwise
