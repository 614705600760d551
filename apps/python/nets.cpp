// Nets and solvers. Values cross as copies in NCHW order; cortado/_net.py gives them pycaffe's
// look.
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "apps/cortado/setup.hpp"
#include "apps/python/module.hpp"
#include "framework/log.hpp"
#include "framework/solver.hpp"

namespace cortado::python {
namespace {

using namespace framework;
using app::RunFlags;
using Names = std::vector<std::string>;
using Floats = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;
using NewFloats = nb::ndarray<nb::numpy, float>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

Array to_array(const Floats& given) {
  return {{given.shape_ptr(), given.shape_ptr() + given.ndim()},
          {given.data(), given.data() + given.size()}};
}

NewFloats to_numpy(Array array) {
  auto* values = new std::vector<float>(std::move(array.values));
  const nb::capsule owner(values,
                          [](void* held) noexcept { delete static_cast<decltype(values)>(held); });
  const std::vector<size_t> shape(array.sizes.begin(), array.sizes.end());
  return {values->data(), shape.size(), shape.data(), owner};
}

// A net, and the results of its last pass.
class NetHandle {
 public:
  NetHandle(Net& net, std::shared_ptr<Runtime> runtime, std::shared_ptr<void> owner)
      : runtime_(std::move(runtime)),
        owner_(std::move(owner)),
        net_(&net),
        first_sizes_(net.record({}).sizes) {}

  static NetHandle make(const proto::NetParameter& config, std::shared_ptr<Runtime> runtime) {
    auto net = std::make_shared<Net>(config, runtime);
    return {*net, std::move(runtime), net};
  }

  Net& net() const { return *net_; }

  // The same net on the same parameters. For each blob it has a further input, "NAME diff", which
  // is added to that blob's gradient.
  NetHandle with_seeds(const Names& blobs) const {
    proto::NetParameter config = net_->config();
    for (const std::string& name : blobs) {
      const auto add_layer = [&](const char* type, const std::string& top) {
        proto::LayerParameter* layer = config.add_layer();
        layer->set_name(top);
        layer->set_type(type);
        layer->add_top(top);
        return layer;
      };
      const Dims& sizes = first_sizes_.at(name);
      add_layer("Input", name + " diff")
          ->mutable_input_param()
          ->add_shape()
          ->mutable_dim()
          ->Add(sizes.begin(), sizes.end());
      proto::LayerParameter* product = add_layer("Eltwise", name + " seeded");
      product->add_bottom(name);
      product->add_bottom(name + " diff");
      product->mutable_eltwise_param()->set_operation(proto::EltwiseParameter::PROD);
      product->add_loss_weight(1);
    }
    return make(config, runtime_);
  }

  void keep(const std::string& blob) {
    net_->keep(blob);
    if (kept_.insert(blob).second) backward_.reset();
  }

  void set_input(const std::string& name, const Floats& values) {
    Array array = to_array(values);
    if (backward_ && backward_->inputs.at(name).sizes != array.sizes) backward_.reset();
    net_->set_input(name, std::move(array));
  }

  // `number` picks the batch, and the random numbers.
  void forward(int64_t number) { run(net_->forward_pass(), number); }

  // This repeats the forward pass, so it puts back the statistics that it finds.
  void backward(int64_t number) {
    if (!backward_) backward_ = net_->record({.backward = true, .blobs = kept_});
    runtime_->prepare();
    Storage& statistics = *runtime_->parameters().statistics;
    if (statistics.front().count() == 0) return run(*backward_, number);
    const Array before = statistics.read(runtime_->stream(), statistics.front());
    run(*backward_, number);
    statistics.write(runtime_->stream(), statistics.front(), before.values);
  }

  void show(const Pass& pass) { last_ = pass; }

  std::optional<NewFloats> result(const std::string& blob, bool gradient) const {
    if (!last_) return std::nullopt;
    const auto& results = gradient ? last_->gradients : last_->blobs;
    if (!results.contains(blob)) return std::nullopt;
    return to_numpy(last_->results->read(runtime_->stream(), results.at(blob)));
  }

  const Parameter& parameter(int layer, int index) const {
    return net_->layers().at(layer).parameters.at(index);
  }

 private:
  void run(Pass& pass, int64_t number) {
    net_->load(pass, {.pass = number});
    runtime_->run(*pass.program);
    last_ = pass;
    runtime_->check_status();
  }

  std::shared_ptr<Runtime> runtime_;
  std::shared_ptr<void> owner_;  // the net itself, or its solver
  Net* net_;
  std::map<std::string, Dims> first_sizes_;  // of the blobs, before any input is reshaped
  std::set<std::string> kept_;
  std::optional<Pass> backward_;
  std::optional<Pass> last_;
};

class SolverHandle {
 public:
  SolverHandle(const std::string& file, const RunFlags& flags) {
    Overrides overrides = app::overrides_of(flags);
    SolverConfig config = read_solver(file, overrides, app::state_of(flags));
    overrides.require_all_used();
    solver_ = std::make_shared<Solver>(config,
                                       app::run_options(flags, config.train_net, config.settings));
    test_nets_ = std::ssize(config.test_nets);
    Names weights;
    for (const std::string& listed : config.settings.weights()) {
      std::ranges::copy(app::split_commas(listed), std::back_inserter(weights));
    }
    if (!weights.empty()) solver_->load_weights(weights);
  }

  Solver& solver() const { return *solver_; }

  // The training net, then the test nets.
  std::vector<NetHandle> nets() const {
    const std::shared_ptr<Runtime> runtime(solver_, &solver_->runtime());
    std::vector<NetHandle> nets = {{solver_->net(), runtime, solver_}};
    for (int i = 0; i < test_nets_; ++i) nets.emplace_back(solver_->test_net(i), runtime, solver_);
    return nets;
  }

  // Calls `work` without the interpreter's lock. Ctrl-C stops it between iterations.
  void interruptibly(const std::function<void(Solver&)>& work) const {
    std::optional<nb::python_error> interrupt;
    solver_->set_action_source([&] {
      const nb::gil_scoped_acquire locked;
      if (!interrupt && PyErr_CheckSignals() != 0) interrupt.emplace();
      return interrupt ? Solver::Action::stop : Solver::Action::none;
    });
    {
      const nb::gil_scoped_release unlocked;
      work(*solver_);
    }
    if (interrupt) throw std::move(*interrupt);
  }

  std::map<std::string, double> test(int index) const {
    require(index >= 0 && index < test_nets_, "there is no test net {}; the solver has {}", index,
            test_nets_);
    std::map<std::string, double> means;
    solver_->set_metrics_sink([&](int64_t /*iteration*/, const Solver::Metrics& metrics) {
      for (const auto& [name, value] : metrics) means[name.substr(name.find('/') + 1)] = value;
    });
    const std::shared_ptr<void> at_exit(
        nullptr, [&](void*) { solver_->set_metrics_sink([](int64_t, const Solver::Metrics&) {}); });
    interruptibly([&](Solver& solver) { solver.test(index); });
    return means;
  }

 private:
  std::shared_ptr<Solver> solver_;
  int test_nets_ = 0;
};

NetHandle open_net(const std::string& file, bool training, std::optional<uint32_t> seed,
                   const RunFlags& flags) {
  const auto config = app::read_model(file, training ? proto::TRAIN : proto::TEST, flags);
  RunOptions options = app::run_options(flags, config);
  if (seed) options.seed = *seed;
  return NetHandle::make(config, std::make_shared<Runtime>(options));
}

// Each layer's name, tops and number of parameters.
nb::list list_layers(const NetHandle& handle) {
  nb::list layers;
  const Net& net = handle.net();
  for (int i = 0; i < net.config().layer_size(); ++i) {
    const auto& tops = net.config().layer(i).top();
    layers.append(nb::make_tuple(net.layers()[i].key, Names(tops.begin(), tops.end()),
                                 net.layers()[i].parameters.size()));
  }
  return layers;
}

// The sizes of every blob, and the names of the inputs and of the outputs.
nb::tuple list_blobs(const NetHandle& handle) {
  const Pass pass = handle.net().record({});
  Names inputs, outputs;
  for (const auto& entry : pass.inputs) inputs.push_back(entry.first);
  for (const Output& output : pass.outputs) outputs.push_back(output.name);
  return nb::make_tuple(pass.sizes, inputs, outputs);
}

void define_net(nb::module_& module) {
  module.def("open_net", open_net, nb::arg("file"), nb::arg("training"), nb::arg("seed").none(),
             nb::arg("flags"));
  nb::class_<NetHandle>(module, "Net")
      .def("layers", list_layers)
      .def("blobs", list_blobs)
      .def("with_seeds", &NetHandle::with_seeds)
      .def("keep", &NetHandle::keep)
      .def("set_input", &NetHandle::set_input)
      .def("set_memory_data",
           [](NetHandle& self, const std::string& layer, const Floats& samples,
              const Floats& labels) {
             self.net().set_memory_data(layer, to_array(samples), to_array(labels));
           })
      .def("forward", &NetHandle::forward, Unlocked())
      .def("backward", &NetHandle::backward, Unlocked())
      .def("result", &NetHandle::result)
      .def(
          "read",
          [](NetHandle& self, int layer, int index, bool gradient) {
            const Parameter& parameter = self.parameter(layer, index);
            return to_numpy(gradient ? self.net().gradient(parameter) : self.net().read(parameter));
          })
      .def("write",
           [](NetHandle& self, int layer, int index, const Floats& values) {
             self.net().write(self.parameter(layer, index), to_array(values).values);
           })
      .def("load", [](NetHandle& self,
                      const std::string& path) { log_report(load_weights({&self.net()}, {path})); })
      .def("save", [](NetHandle& self, const std::string& path) {
        save_weights(self.net(), path,
                     path.ends_with(".h5") ? WeightFormat::hdf5 : WeightFormat::binary);
      });
}

void define_solver(nb::module_& module) {
  nb::class_<SolverHandle>(module, "Solver")
      .def(nb::init<std::string, RunFlags>())
      .def("nets", &SolverHandle::nets)
      .def("iteration", [](SolverHandle& self) { return self.solver().iteration(); })
      .def("step",
           [](SolverHandle& self, int64_t iterations) {
             self.interruptibly([=](Solver& solver) { solver.step(iterations); });
           })
      .def("solve", [](SolverHandle& self) { self.interruptibly(&Solver::solve); })
      .def("show_step", [](SolverHandle& self, NetHandle& net) { net.show(self.solver().pass()); })
      .def("test", &SolverHandle::test)
      .def("snapshot", [](SolverHandle& self) { return self.solver().snapshot(); })
      .def("restore",
           [](SolverHandle& self, const std::string& path) { self.solver().restore(path); });
}

}  // namespace

void define_nets(nb::module_& module) {
  nb::class_<RunFlags>(module, "Flags")
      .def(nb::init<>())
      .def_rw("cpu", &RunFlags::cpu)
      .def_rw("gpu", &RunFlags::gpu)
      .def_rw("precision", &RunFlags::precision)
      .def_rw("assignments", &RunFlags::assignments)
      .def_rw("stages", &RunFlags::stages)
      .def_rw("level", &RunFlags::level)
      .def_rw("deterministic", &RunFlags::deterministic)
      .def_rw("tune", &RunFlags::tune);
  define_net(module);
  define_solver(module);
}

}  // namespace cortado::python
