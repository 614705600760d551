// Pointwise and Reduce on the GPU: each formula is compiled into a kernel of its own.
#include <map>
#include <mutex>

#include "cuda/kernel.cuh"
#include "formula/kernel_source.hpp"
#include "ops/pointwise/engines.hpp"

namespace cortado::pointwise {
namespace {

// Kernels stay loaded for the life of the process, and serve every GPU of their architecture.
const void* load(const KernelSource& source, int architecture) {
  struct Entry {
    std::mutex mutex;  // its own, so that different kernels can be compiled at once
    std::string code;  // the driver may read it again for each GPU
    cudaKernel_t kernel = nullptr;
  };
  static std::mutex mutex;
  static std::map<std::pair<int, std::string>, Entry> entries;
  std::unique_lock lock(mutex);
  Entry& entry = entries[{architecture, source.text}];
  lock.unlock();

  const std::lock_guard entry_lock(entry.mutex);
  if (entry.kernel == nullptr) {
    entry.code = compile(source, architecture);
    cudaLibrary_t library = nullptr;
    check_cuda(
        cudaLibraryLoadData(&library, entry.code.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
        "loading a generated kernel");
    check_cuda(cudaLibraryGetKernel(&entry.kernel, library, source.name.c_str()),
               "finding a generated kernel");
  }
  // Puts it on the current GPU now, rather than in the middle of its first launch.
  cudaFuncAttributes attributes{};
  check_cuda(cudaFuncGetAttributes(&attributes, static_cast<const void*>(entry.kernel)),
             "loading a generated kernel");
  return entry.kernel;
}

Kernel build(const KernelSource& source, int architecture) {
  const Launch how{.grid = static_cast<unsigned>(source.blocks),
                   .block = static_cast<unsigned>(source.threads),
                   .early = true};
  return [how, kernel = load(source, architecture), tensors = source.tensors,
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

Candidate candidate(const Problem& problem, const Device& device, const KernelSource& source,
                    std::string config) {
  constexpr double kMergeSeconds = 1.5e-6;
  return {.config = std::move(config),
          .seconds = streaming_seconds(problem, device, source.efficiency) +
                     (source.splits > 1 ? kMergeSeconds : 0),
          .workspace_bytes = source.workspace_bytes,
          .build = [source, architecture = device.architecture] {
            return build(source, architecture);
          }};
}

}  // namespace

Offer generated_pointwise(const Pointwise& p, const Device& device) {
  return {{candidate(p, device, generate(p), "")}};
}

Offer generated_reduce(const Reduce& p, const Device& device) {
  Offer offered{{candidate(p, device, generate(p, device, false), "whole")}};
  const KernelSource split = generate(p, device, true);
  if (split.splits > 1) offered.candidates.push_back(candidate(p, device, split, "split"));
  return offered;
}

}  // namespace cortado::pointwise
