// cuDNN's graph API: descriptors, and the timing of a graph.
#pragma once

#include <cudnn.h>

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "cortado/require.hpp"
#include "opbench/peer.hpp"

namespace cortado::opbench {

void check(cudnnStatus_t status, const char* what);
cudnnHandle_t handle();
cudnnDataType_t cudnn_type(DataType type);

// Keeps alive the descriptors that it refers to.
class Descriptor {
 public:
  using Name = cudnnBackendAttributeName_t;
  using Type = cudnnBackendAttributeType_t;

  explicit Descriptor(cudnnBackendDescriptorType_t type) {
    cudnnBackendDescriptor_t created = nullptr;
    check(cudnnBackendCreateDescriptor(type, &created), "creating a descriptor");
    raw_.reset(created, cudnnBackendDestroyDescriptor);
  }

  cudnnBackendDescriptor_t raw() const { return raw_.get(); }

  template <class T>
  Descriptor& set(Name name, Type type, const std::vector<T>& values) {
    check(cudnnBackendSetAttribute(raw(), name, type, std::ssize(values),
                                   static_cast<const void*>(values.data())),
          fmt::format("setting attribute {}", static_cast<int>(name)).c_str());
    return *this;
  }
  template <class T>
  Descriptor& set(Name name, Type type, T value) {
    return set(name, type, std::vector<T>{value});
  }
  Descriptor& set(Name name, const Dims& values) { return set(name, CUDNN_TYPE_INT64, values); }
  Descriptor& set(Name name, const Descriptor& other) { return set(name, std::vector{other}); }
  Descriptor& set(Name name, const std::vector<Descriptor>& others) {
    std::vector<cudnnBackendDescriptor_t> raws;
    for (const Descriptor& other : others) raws.push_back(parts_.emplace_back(other).raw());
    return set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, raws);
  }

  // Empty if cuDNN has none.
  template <class T>
  std::vector<T> get(Name name, Type type) const {
    std::vector<T> values(64);
    int64_t count = 0;
    if (cudnnBackendGetAttribute(raw(), name, type, std::ssize(values), &count, values.data()) !=
        CUDNN_STATUS_SUCCESS) {
      return {};
    }
    values.resize(std::min(count, std::ssize(values)));
    return values;
  }
  std::vector<Descriptor> get(Name name, cudnnBackendDescriptorType_t type, int64_t most) const {
    std::vector<Descriptor> found;
    std::vector<cudnnBackendDescriptor_t> raws;
    for (int64_t i = 0; i < most; ++i) raws.push_back(found.emplace_back(type).raw());
    int64_t count = 0;
    if (most == 0 ||
        cudnnBackendGetAttribute(raw(), name, CUDNN_TYPE_BACKEND_DESCRIPTOR, most, &count,
                                 static_cast<void*>(raws.data())) != CUDNN_STATUS_SUCCESS) {
      return {};
    }
    found.erase(found.begin() + std::min(count, most), found.end());
    return found;
  }

  bool try_finish() const { return cudnnBackendFinalize(raw()) == CUDNN_STATUS_SUCCESS; }
  Descriptor finish(const char* what) const {
    check(cudnnBackendFinalize(raw()), what);
    return *this;
  }

 private:
  std::vector<Descriptor> parts_;
  std::shared_ptr<void> raw_;
};

struct PeerGraph {
  std::vector<Descriptor> operations;
  // By tensor id, for one copy of the operands.
  std::function<std::map<int64_t, void*>(const Bindings&)> addresses;
  bool true_fp32 = false;  // tensor cores may not be used
};

// Chooses as PyTorch's benchmark mode does: the plans that the heuristics rank first are timed,
// with no limit on workspace.
std::optional<PeerResult> time_graph(const PeerGraph& graph, const verify::Workload& workload,
                                     Stream& stream, const PeerOptions& options);

// Nothing if the problem is of another operation, or has settings that are not put to cuDNN.
std::optional<PeerResult> time_attention(const Problem& problem, const verify::Workload& workload,
                                         Stream& stream, PeerOptions options);
// These two take a problem of their own kind, in either pass.
std::optional<PeerResult> time_rnn(const Problem& problem, const verify::Workload& workload,
                                   Stream& stream);
std::optional<PeerResult> time_norm(const Problem& problem, const verify::Workload& workload,
                                    Stream& stream, PeerOptions options);

}  // namespace cortado::opbench
