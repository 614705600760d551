// Times a recurrent layer through cuDNN's RNN API, with the faster of its standard and persistent
// algorithms. Its weights lie in a buffer of its own form, and its gradients have their type.
#include "cortado/rnn.hpp"
#include "opbench/cudnn_backend.hpp"
#include "opbench/timing.hpp"
#include "ops/rnn/shape.hpp"

namespace cortado::opbench {
namespace {

template <class T>
std::shared_ptr<T> create(cudnnStatus_t (*make)(T**), cudnnStatus_t (*destroy)(T*)) {
  T* created = nullptr;
  check(make(&created), "creating a descriptor");
  return {created, destroy};
}

cudnnRNNMode_t mode_of(Cell cell) {
  if (cell == Cell::tanh || cell == Cell::relu) {
    return cell == Cell::tanh ? CUDNN_RNN_TANH : CUDNN_RNN_RELU;
  }
  return cell == Cell::gru ? CUDNN_GRU : CUDNN_LSTM;
}

class PeerRnn {
 public:
  PeerRnn(const Rnn& p, cudnnRNNAlgo_t algorithm, Stream& stream) : p_(p) {
    const rnn::Shape s(p);
    const cudnnDataType_t type = cudnn_type(p.x.type);
    const auto batch = static_cast<int>(s.batch), units = static_cast<int>(s.units);
    const cudnnMathType_t math = p.x.type != DataType::f32 ? CUDNN_TENSOR_OP_MATH
                                 : p.math == Math::tf32    ? CUDNN_DEFAULT_MATH
                                                           : CUDNN_FMA_MATH;
    check(cudnnSetDropoutDescriptor(dropout_.get(), handle(), 0, nullptr, 0, 0), "dropout");
    check(cudnnSetRNNDescriptor_v8(
              net_.get(), algorithm, mode_of(p.cell), CUDNN_RNN_DOUBLE_BIAS,
              s.directions == 2 ? CUDNN_BIDIRECTIONAL : CUDNN_UNIDIRECTIONAL, CUDNN_LINEAR_INPUT,
              type, CUDNN_DATA_FLOAT, math, static_cast<int>(s.inputs), units, units,
              static_cast<int>(s.layers), dropout_.get(), CUDNN_RNN_PADDED_IO_DISABLED),
          "describing the layers");
    const std::vector<int> lengths(batch, static_cast<int>(s.steps));
    for (const auto& [data, width] : {std::pair{x_, s.inputs}, {y_, s.directions * s.units}}) {
      check(cudnnSetRNNDataDescriptor(data.get(), type, CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED,
                                      lengths[0], batch, static_cast<int>(width), lengths.data(),
                                      nullptr),
            "describing sequences");
    }
    const int sizes[] = {static_cast<int>(s.layers * s.directions), batch, units};
    const int strides[] = {batch * units, units, 1};
    check(cudnnSetTensorNdDescriptor(state_.get(), type, 3, sizes, strides), "describing states");

    size_t weight_bytes = 0, workspace_bytes = 0, reserve_bytes = 0;
    check(cudnnGetRNNWeightSpaceSize(handle(), net_.get(), &weight_bytes), "sizing the weights");
    check(cudnnGetRNNTempSpaceSizes(handle(), net_.get(), CUDNN_FWD_MODE_TRAINING, x_.get(),
                                    &workspace_bytes, &reserve_bytes),
          "sizing the workspace");
    const size_t y_bytes = product(s.y()) * size_of(p.x.type);
    for (const auto& [buffer, bytes] : {std::pair{&weights_, weight_bytes},
                                        {&dweights_, weight_bytes},
                                        {&workspace_, workspace_bytes},
                                        {&reserve_, reserve_bytes},
                                        {&outputs_, y_bytes},
                                        {&lengths_, batch * sizeof(int)}}) {
      *buffer = Buffer(stream.device(), bytes);
      stream.fill(buffer->data(), 0, bytes);
    }
    stream.copy(lengths_.data(), lengths.data(), lengths_.size());
  }

  size_t workspace_bytes() const { return workspace_.size(); }

  void forward(const Bindings& at) const {
    check(cudnnRNNForward(handle(), net_.get(), CUDNN_FWD_MODE_TRAINING, lengths(), x_.get(),
                          at[p_.x], y_.get(), outputs_.data(), state_.get(), nullptr, nullptr,
                          state_.get(), nullptr, nullptr, weights_.size(), weights_.data(),
                          workspace_.size(), workspace_.data(), reserve_.size(), reserve_.data()),
          "the forward pass");
  }
  void backward(const RnnBackward& p, const Bindings& at) const {
    check(cudnnRNNBackwardData_v8(handle(), net_.get(), lengths(), y_.get(), outputs_.data(),
                                  at[p.dy], x_.get(), at[p.dx], state_.get(), nullptr, nullptr,
                                  nullptr, state_.get(), nullptr, nullptr, nullptr, weights_.size(),
                                  weights_.data(), workspace_.size(), workspace_.data(),
                                  reserve_.size(), reserve_.data()),
          "the data gradient");
    check(cudnnRNNBackwardWeights_v8(
              handle(), net_.get(), CUDNN_WGRAD_MODE_ADD, lengths(), x_.get(), at[p_.x],
              state_.get(), nullptr, y_.get(), outputs_.data(), dweights_.size(), dweights_.data(),
              workspace_.size(), workspace_.data(), reserve_.size(), reserve_.data()),
          "the weight gradient");
  }

 private:
  const int32_t* lengths() const { return static_cast<const int32_t*>(lengths_.data()); }

  const Rnn& p_;
  std::shared_ptr<cudnnDropoutStruct> dropout_ =
      create(cudnnCreateDropoutDescriptor, cudnnDestroyDropoutDescriptor);
  std::shared_ptr<cudnnRNNStruct> net_ =
      create(cudnnCreateRNNDescriptor, cudnnDestroyRNNDescriptor);
  std::shared_ptr<cudnnRNNDataStruct> x_ =
      create(cudnnCreateRNNDataDescriptor, cudnnDestroyRNNDataDescriptor);
  std::shared_ptr<cudnnRNNDataStruct> y_ =
      create(cudnnCreateRNNDataDescriptor, cudnnDestroyRNNDataDescriptor);
  std::shared_ptr<cudnnTensorStruct> state_ =
      create(cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor);
  Buffer weights_, dweights_, workspace_, reserve_, outputs_, lengths_;
};

}  // namespace

std::optional<PeerResult> time_rnn(const Problem& problem, const verify::Workload& workload,
                                   Stream& stream) {
  const auto* backward = problem.as<RnnBackward>();
  const Rnn& p = backward != nullptr ? backward->rnn : problem.as<RnnForward>()->rnn;
  if (p.lengths || p.cont || !p.x.is_packed() || problem.flops() == 0) return std::nullopt;
  if (backward != nullptr && !(backward->dx && backward->dw && backward->du)) return std::nullopt;
  check(cudnnSetStream(handle(), static_cast<cudaStream_t>(stream.native())), "setting the stream");
  std::optional<PeerResult> best;
  for (const cudnnRNNAlgo_t algorithm : {CUDNN_RNN_ALGO_STANDARD, CUDNN_RNN_ALGO_PERSIST_STATIC}) {
    try {
      const PeerRnn peer(p, algorithm, stream);
      const Call call = [&](int copy, Stream& /*stream*/) {
        const Bindings& at = workload.bindings(copy);
        backward != nullptr ? peer.backward(*backward, at) : peer.forward(at);
      };
      peer.forward(workload.bindings());
      call(0, stream);  // loads its code
      const double seconds = time_replays(call, workload.copies(), stream);
      if (!best || seconds < best->seconds) best = {seconds, peer.workspace_bytes()};
    } catch (const Error& error) {
      // The persistent algorithm takes only some sizes.
      if (!best || error.kind() == ErrorKind::device) throw;
    }
  }
  return best;
}

}  // namespace cortado::opbench
