// Nets on another framework's memory. cortado/_compile/ makes PyTorch's graphs into these.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "apps/python/module.hpp"
#include "cortado/require.hpp"
#include "framework/hosted/net.hpp"
#include "framework/onnx/import/translate.hpp"

namespace cortado::python {
namespace {

using namespace framework;
using Names = std::vector<std::string>;
using Addresses = std::vector<uintptr_t>;
// _native.pyi names the fields of these.
using GivenAttribute = std::variant<int64_t, double, Dims, std::string>;
using GivenOperator =
    std::tuple<std::string, std::string, Names, std::string, std::map<std::string, GivenAttribute>>;
using GivenLoan = std::tuple<std::string, std::string, Dims, Dims, bool, bool>;
using Refusals = std::map<std::string, std::string>;

onnx::Attribute to_attribute(const GivenAttribute& given) {
  if (const auto* text = std::get_if<std::string>(&given)) return {.text = *text};
  onnx::Constant values{.whole = !std::holds_alternative<double>(given)};
  if (const auto* real = std::get_if<double>(&given)) values.floats = {static_cast<float>(*real)};
  if (const auto* one = std::get_if<int64_t>(&given)) values.integers = {*one};
  if (const auto* list = std::get_if<Dims>(&given)) {
    values.integers = *list;
    values.sizes = {std::ssize(*list)};
  }
  return {std::make_shared<onnx::Constant>(values)};
}

std::vector<onnx::Operator> to_operators(const std::vector<GivenOperator>& given) {
  std::vector<onnx::Operator> operators;
  for (const auto& [type, name, inputs, output, attributes] : given) {
    onnx::Operator& op = operators.emplace_back(onnx::Operator{type, name, inputs, {output}});
    for (const auto& [key, value] : attributes) op.attributes[key] = to_attribute(value);
  }
  return operators;
}

std::vector<Loan> to_loans(const std::vector<GivenLoan>& given) {
  static const std::map<std::string, DataType> types = {
      {"f32", DataType::f32}, {"f16", DataType::f16}, {"bf16", DataType::bf16}};
  std::vector<Loan> loans;
  for (const auto& [name, type, sizes, strides, stored, has_gradient] : given) {
    Loan& loan =
        loans.emplace_back(Loan{name, Tensor::strided(types.at(type), sizes, strides), stored});
    if (has_gradient) loan.gradient = Tensor::strided(types.at(type), sizes, strides);
  }
  return loans;
}

std::vector<void*> to_pointers(const Addresses& addresses) {
  std::vector<void*> pointers(addresses.size());
  std::ranges::transform(addresses, pointers.begin(), pointer);
  return pointers;
}

struct HostedHandle {
  std::shared_ptr<HostedNet> net;
  std::optional<int> gpu;

  void run(void (HostedNet::*half)(const HostedNet::Places&, Stream&),
           const HostedNet::Places& places, uintptr_t stream) const {
    if (gpu) return ((*net).*half)(places, *callers_stream(*gpu, stream, net));
    const nb::gil_scoped_release unlocked;
    Stream here(Device::cpu());
    ((*net).*half)(places, here);
  }
};

std::variant<HostedHandle, Refusals> host(const std::vector<GivenOperator>& operators,
                                          const std::vector<GivenLoan>& inputs,
                                          const std::vector<GivenLoan>& outputs,
                                          std::optional<int> gpu, const std::string& precision,
                                          bool deterministic, bool tune) {
  const nb::gil_scoped_release unlocked;
  RunOptions options{.device = gpu ? Device::cuda(*gpu) : Device::cpu(),
                     .precision = parse_precision(precision)};
  options.graph.plan.deterministic = deterministic;
  options.graph.plan.tune = tune;
  try {
    return HostedHandle{std::make_shared<HostedNet>(to_operators(operators), to_loans(inputs),
                                                    to_loans(outputs), options),
                        gpu};
  } catch (const onnx::Refusal& refusal) {
    return refusal.reasons;
  }
}

}  // namespace

void define_hosted(nb::module_& module) {
  nb::class_<HostedHandle>(module, "HostedNet")
      .def_prop_ro("arena_bytes",
                   [](const HostedHandle& self) { return self.net->executable().arena_bytes(); })
      .def("launches",
           [](const HostedHandle& self) {
             std::vector<std::tuple<int, std::string>> launches;
             for (const Step& step : self.net->executable().steps())
               launches.emplace_back(step.part, step.problem.to_string());
             return launches;
           })
      .def("read_by_backward",
           [](const HostedHandle& self) { return self.net->read_by_backward(); })
      .def("forward",
           [](const HostedHandle& self, const Addresses& inputs, const Addresses& outputs,
              uintptr_t arena, uintptr_t stream, bool may_capture) {
             self.run(&HostedNet::forward,
                      {to_pointers(inputs), to_pointers(outputs), {}, pointer(arena), may_capture},
                      stream);
           })
      .def("backward",
           [](const HostedHandle& self, const Addresses& inputs, const Addresses& seeds,
              const Addresses& gradients, uintptr_t arena, uintptr_t stream, bool may_capture) {
             self.run(&HostedNet::backward,
                      {to_pointers(inputs), to_pointers(seeds), to_pointers(gradients),
                       pointer(arena), may_capture},
                      stream);
           });
  module.def("host", host, nb::arg("operators"), nb::arg("inputs"), nb::arg("outputs"),
             nb::arg("gpu").none(), nb::arg("precision"), nb::arg("deterministic"),
             nb::arg("tune"));
}

}  // namespace cortado::python
