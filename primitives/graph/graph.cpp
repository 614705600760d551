// Recording a graph.
#include "cortado/graph.hpp"

#include <algorithm>

#include "cortado/pointwise.hpp"
#include "cortado/require.hpp"
#include "plan/operation.hpp"

namespace cortado {
namespace {

void call_fields(Call& call, Fields& fields) {
  for (size_t i = 0; i < call.inputs.size(); ++i)
    fields.input("in" + std::to_string(i), call.inputs[i]);
  for (size_t i = 0; i < call.outputs.size(); ++i)
    fields.output("out" + std::to_string(i), call.outputs[i]);
}

Offer call_engine(const Call& call, const Device& device) {
  return offer(streaming_seconds(call, device), [call](const Arguments& arguments) {
    call.function(arguments.bindings, arguments.stream);
  });
}

void insert_sorted(std::vector<uint64_t>& buffers, const Tensor& tensor) {
  const auto place = std::ranges::lower_bound(buffers, tensor.buffer);
  if (place == buffers.end() || *place != tensor.buffer) buffers.insert(place, tensor.buffer);
}

}  // namespace

const Operation& Call::operation() {
  static const Operation op = define<Call>({
      .name = "call",
      .fields = call_fields,
      .validate = [](const Call& call) { require(call.function != nullptr, "function is empty"); },
      .engines = {{"caller", DeviceKind::cpu, call_engine},
                  {"caller", DeviceKind::cuda, call_engine}},
  });
  return op;
}

void Graph::external(const Tensor& tensor) { insert_sorted(external_, tensor); }
void Graph::freeze(const Tensor& tensor) {
  external(tensor);
  insert_sorted(frozen_, tensor);
}
void Graph::keep(const Tensor& tensor) { insert_sorted(kept_, tensor); }

bool Graph::is_external(const Tensor& tensor) const {
  return std::ranges::binary_search(external_, tensor.buffer);
}
bool Graph::is_frozen(const Tensor& tensor) const {
  return std::ranges::binary_search(frozen_, tensor.buffer);
}
bool Graph::is_kept(const Tensor& tensor) const {
  return std::ranges::binary_search(kept_, tensor.buffer);
}

void Graph::add(Problem problem) {
  problem.validate();
  nodes_.push_back({std::move(problem), label_, part_});
}

Tensor Graph::evaluate(const Expression& formula, DataType type) {
  const std::vector<Tensor> inputs = formula.tensors();
  require(!inputs.empty(), "a formula with no tensor has no sizes; use assign() with an output");
  // A key of random numbers lends no sizes, and is the only i32 [4] that most formulas read.
  const auto weight = [](const Tensor& t) {
    const bool key = t.type == DataType::i32 && t.sizes == Dims{4};
    return std::pair(key ? -1 : t.count() == 0 ? INT64_MAX : t.count(), t.rank());
  };
  Tensor model = *std::ranges::max_element(inputs, {}, weight);
  for (const Tensor& input : inputs) {
    if (input.rank() != model.rank() || weight(input).first < 0) continue;
    for (int axis = 0; axis < model.rank(); ++axis) {
      if (model.sizes[axis] != 1 || input.sizes[axis] == 1) continue;
      model.sizes[axis] = input.sizes[axis];
      model = Tensor::packed(model.type, model.sizes);
    }
  }
  Tensor y = Tensor::like(model, type);
  add(assign(y, formula));
  return y;
}

Tensor Graph::reshape(const Tensor& x, const Dims& sizes) {
  if (const auto view = x.reshape(sizes)) return *view;
  const Tensor copy = Tensor::packed(x.type, x.sizes);
  add(assign(copy, x));
  return *copy.reshape(sizes);
}

}  // namespace cortado
