// A layer wants its parameters in FP32, and filters channels last. Where the host's tensor is like
// that, the layer reads it and writes its gradient directly. Otherwise each goes through a copy in
// the arena, which the graph drops if nothing reads it.
#include "framework/hosted/recorder.hpp"

#include <algorithm>

#include "framework/net/recording/recorder.hpp"

namespace cortado::framework {
namespace {

// The view with the very strides of `model`, if they are alike but for axes of size 1.
std::optional<Tensor> laid_out_like(Tensor view, const Tensor& model) {
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.sizes[axis] == 1) view.strides[axis] = model.strides[axis];
  }
  return view.type == model.type && view.strides == model.strides ? std::optional(view)
                                                                  : std::nullopt;
}

class LoanRecorder final : public Recorder {
 public:
  LoanRecorder(NetCore& net, const onnx::Translation& translation, const std::vector<Loan>& inputs,
               bool backward)
      : Recorder(net, {.backward = backward}), translation_(translation), inputs_(inputs) {}

  void forward(const std::vector<Loan>& outputs) {
    for (int i = 0; i < translation_.net.layer_size(); ++i) {
      const proto::LayerParameter& layer = translation_.net.layer(i);
      net.add_layer(layer);
      record_layer(i);
      if (layer.type() == "Input")
        layers[i].tops[0]->needs_gradient = static_cast<bool>(input_named(layer.top(0)).gradient);
    }
    pass.routine->begin({"statistics"});
    record_updates();
    pass.routine->begin({"outputs"});
    for (const Loan& output : outputs)
      graph().add(assign(output.value, value_named(output.name).tensor));
  }

  void backward(const std::vector<Loan>& outputs) {
    for (const Loan& output : outputs) {
      if (output.gradient) value_named(output.name).gradient = output.gradient;
    }
    // Right after each layer, so that the copies do not pile up.
    for (LayerRecord& layer : layers) {
      if (!layer.backward) continue;
      layer.backward = [this, own = std::move(layer.backward)](Backward& b) {
        own(b);
        for (const auto& [to, from] : std::exchange(copies_, {}))
          graph().add(assign(to, is_first_write(to) ? from : to + from));
      };
    }
    propagate_gradients();
    pass.routine->begin({"outputs"});
    for (const Loan& input : inputs_) {
      if (!input.gradient || !is_first_write(input.gradient)) continue;
      graph().add(
          assign(input.gradient, input.stored ? 0 : value_named(input.name).gradient.value_or(0)));
    }
  }

  Parameter declare_parameter(int layer, const Dims& sizes,
                              const proto::FillerParameter& /*filler*/,
                              ParameterKind kind) override {
    const size_t number = layers[layer].parameters++;
    const onnx::Constant& given = *translation_.parameters.at(layer).at(number);
    require(given.sizes == sizes, "parameter {} is {}, but must be {}", number,
            to_string(given.sizes), to_string(sizes));
    Use use{.value = given.lent};
    if (given.lent) {
      use.gradient = gradient_of(given);
    } else {
      use.value = pass.results->add(Tensor::packed(DataType::f32, sizes), given.floats);
    }
    ParameterRecord& record = records_.emplace_back(
        ParameterRecord{.kind = kind, .rate_mult = use.gradient ? 1.0F : 0.0F});
    uses_[&record] = use;

    // Only formulas use statistics, and those take any type.
    const Tensor model = kind == ParameterKind::filter ? Tensor::channels_last(DataType::f32, sizes)
                                                       : Tensor::packed(DataType::f32, sizes);
    const Tensor value = kind == ParameterKind::statistic ? use.value : converted(use.value, model);
    if (updated.contains({value.buffer, value.offset})) record_updates();
    return net.layers[layer].parameters.emplace_back(
        Parameter{value, &record, static_cast<bool>(given.lent)});
  }

  Tensor rounded(const Parameter& parameter) override {
    return converted(uses_.at(parameter.record).value,
                     Tensor::like(parameter.value, net.context->type()));
  }

  Backward::Target gradient_target(const Parameter& parameter) override {
    const Tensor& gradient = uses_.at(parameter.record).gradient;
    if (const auto direct = laid_out_like(gradient, parameter.value))
      return {*direct, is_first_write(gradient) ? 0.0F : 1.0F};
    const Tensor copy = Tensor::like(parameter.value);
    copies_.push_back({gradient, copy});
    return {copy};
  }

 private:
  // The host's tensors, as one parameter of one layer sees them.
  struct Use {
    Tensor value;
    Tensor gradient;
  };

  bool take_given_data(int index) override {
    const proto::LayerParameter& layer = net.config.layer(index);
    if (layer.type() != "Input") return false;
    layers[index].tops[0]->tensor = input_named(layer.top(0)).value;
    return true;
  }

  const Loan& input_named(const std::string& name) const {
    return *std::ranges::find(inputs_, name, &Loan::name);
  }

  // The constant shows all of its tensor, and so this shows all of the gradient.
  Tensor gradient_of(const onnx::Constant& given) const {
    const Loan& loan = input_named(given.source);
    if (!loan.gradient) return {};
    require(loan.gradient.strides == loan.value.strides,
            "the gradient of \"{}\" must have its layout", loan.name);
    Tensor view = loan.gradient;
    view.sizes = given.lent.sizes;
    view.strides = given.lent.strides;
    return view;
  }

  // x itself if it has the type and layout of `model`, and else `model`, filled from x.
  Tensor converted(const Tensor& x, const Tensor& model) {
    if (const auto same = laid_out_like(x, model)) return *same;
    graph().add(assign(model, x));
    return model;
  }

  bool is_first_write(const Tensor& gradient) { return written_.insert(gradient.buffer).second; }

  const onnx::Translation& translation_;
  const std::vector<Loan>& inputs_;
  std::deque<ParameterRecord> records_;
  std::map<const ParameterRecord*, Use> uses_;
  std::set<uint64_t> written_;
  std::vector<Assignment> copies_;  // into gradients, which wait for the end of their layer
};

}  // namespace

Recording record_on_loans(const onnx::Translation& layers, const std::vector<Loan>& inputs,
                          const std::vector<Loan>& outputs, Precision precision) {
  const std::unique_ptr<NetCore> net = empty_net(proto::TEST, precision);
  const bool backward =
      std::ranges::any_of(outputs, [](const Loan& y) { return static_cast<bool>(y.gradient); });

  LoanRecorder recorder(*net, layers, inputs, backward);
  Graph& graph = recorder.graph();
  recorder.forward(outputs);
  graph.cut();
  if (backward) recorder.backward(outputs);
  for (const std::vector<Loan>* loans : {&inputs, &outputs}) {
    for (const Loan& loan : *loans) {
      graph.external(loan.value);
      if (loan.stored) graph.keep(loan.value);
      if (loan.gradient) graph.external(loan.gradient);
    }
  }
  recorder.pass.results->declare_external(graph);
  return {std::move(graph), recorder.pass.results};
}

}  // namespace cortado::framework
