#include "framework/onnx/import/translate.hpp"

#include <algorithm>

#include "framework/log_output.hpp"
#include "framework/onnx/import/builder.hpp"
#include "framework/quoting.hpp"
#include "framework/spelling.hpp"

namespace cortado::framework::onnx {
namespace {

// Those that lead to an output, without the outputs that do not.
std::vector<Operator> needed_operators(const OperatorGraph& graph) {
  std::set<std::string> needed(graph.outputs.begin(), graph.outputs.end());
  std::vector<Operator> kept;
  for (size_t i = graph.operators.size(); i-- > 0;) {
    Operator op = graph.operators[i];
    for (std::string& output : op.outputs) {
      if (!needed.contains(output)) output.clear();
    }
    if (std::ranges::all_of(op.outputs, &std::string::empty)) continue;
    needed.insert(op.inputs.begin(), op.inputs.end());
    kept.push_back(std::move(op));
  }
  std::ranges::reverse(kept);
  return kept;
}

class Translator {
 public:
  Translator(const OperatorGraph& graph, const std::vector<Dims>& sizes, Pinned pinned)
      : graph_(graph),
        operators_(needed_operators(graph)),
        batch_(sizes.empty() || sizes[0].empty() ? 1 : sizes[0][0]),
        builder_(batch_) {
    for (const auto& [name, constant] : graph.stored)
      values_[name] = {.sizes = constant->sizes, .constant = constant, .whole = constant->whole};
    for (size_t i = 0; i < sizes.size(); ++i) {
      const GraphInput& input = graph.inputs[i];
      builder_.name = input.name;
      values_[input.name] =
          within("input \"" + input.name + "\"", [&] { return add_input(sizes[i]); });
      values_[input.name].whole = input.whole;
      for (size_t axis = 0; axis < sizes[i].size(); ++axis)
        symbols_[input.shape[axis].symbol] = sizes[i][axis];
    }
    symbols_.erase("");
    if (pinned != Pinned::none) pin_inputs(pinned);
  }

  Translation run() {
    std::map<std::string, std::string> reasons;
    for (const Operator& op : operators_) {
      try {
        translate_operator(op);
      } catch (const Error& error) {
        refusals_[fmt::format("{} ({})", op.type, error.what())].push_back('"' + op.name + '"');
        reasons[op.name] = error.what();
        go_on_behind(op);
      }
    }
    if (refusals_.empty()) return finish();
    std::string message;
    for (const auto& [reason, nodes] : refusals_)
      message += (message.empty() ? "" : "; ") + reason + " at " + join(nodes, SIZE_MAX);
    throw Refusal("these nodes cannot be imported: " + message +
                      ". docs/reference/onnx.md lists the operators",
                  std::move(reasons));
  }

 private:
  Value add_input(const Dims& sizes) {
    Value x = builder_.layer("Input", {}, "shape { dim: " + list_text(sizes) + " }");
    if (!sizes.empty() && sizes[0] == batch_) x.batch.axis = 0;
    return x;
  }

  // Reshape refuses another number of values, and Crop then another shape.
  void pin_inputs(Pinned pinned) {
    for (const GraphInput& input : graph_.inputs) {
      Value& x = values_[input.name];
      Dims dims = x.sizes;
      if (x.batch.axis == 0 && pinned == Pinned::all_but_batch) dims[0] = 0;
      builder_.name = input.name + " has the size that it was imported for";
      const Value same = builder_.layer("Reshape", {x}, "shape { dim: " + list_text(dims) + " }");
      x.layer = builder_.layer("Crop", {x, same}, "axis: 0").layer;
    }
  }

  void translate_operator(const Operator& op) {
    const OperatorType* type = OperatorType::find(op.type);
    require(type != nullptr && (graph_.hosted || !op.type.starts_with("cortado.")),
            "it is not supported");
    for (const auto& [name, attribute] : op.attributes)
      require(std::ranges::count(type->attributes, name) > 0, "it has the attribute {}", name);
    Call& call = calls_.emplace_back(Call{.op = op, .opset = graph_.opset});
    for (const std::string& name : op.inputs) {
      if (unknown_.contains(name)) return go_on_behind(op);
      require(name.empty() || values_.contains(name), "nothing before it makes \"{}\"", name);
      call.inputs.push_back(name.empty() ? Value() : values_.at(name));
    }
    builder_.name = op.name;
    const int first_new = static_cast<int>(builder_.layers.size());
    Values results = type->translate(builder_, call);
    for (size_t i = 0; i < op.outputs.size(); ++i) {
      if (!call.wants(i)) continue;
      require(i < results.size(), "its output {} is not supported", i);
      if (results[i].layer >= first_new) results[i].maker = &call;
      values_[op.outputs[i]] = results[i];
    }
  }

  // The outputs of an operator that was refused are made up, if their sizes are stated.
  void go_on_behind(const Operator& op) {
    for (const std::string& name : op.outputs) {
      if (name.empty()) continue;
      const auto stated = graph_.stated_shapes.find(name);
      Dims sizes;
      for (size_t i = 0; stated != graph_.stated_shapes.end() && i < stated->second.size(); ++i) {
        const Extent& extent = stated->second[i];
        sizes.push_back(symbols_.contains(extent.symbol) ? symbols_.at(extent.symbol)
                                                         : extent.size);
      }
      // One of fewer axes is likely to be a shape, whose values cannot be made up.
      if (sizes.size() >= 2 && std::ranges::min(sizes) > 0) {
        values_[name] = add_input(sizes);
      } else {
        unknown_.insert(name);
      }
    }
  }

  // The layers whose tops are read on the way to these.
  std::set<int> layers_read_for(const std::vector<int>& ends) const {
    const std::set<int> last(ends.begin(), ends.end());
    std::set<int> read;
    for (int i = static_cast<int>(builder_.layers.size()); i-- > 0;) {
      if (!read.contains(i) && !last.contains(i)) continue;
      for (const Value& bottom : builder_.layers[i].bottoms) read.insert(bottom.layer);
    }
    return read;
  }

  // Gives each output a top of its own that nothing reads. Returns their layers.
  std::vector<int> settle_outputs(Translation& result) {
    Values outputs;
    std::vector<int> ends;
    for (const std::string& name : graph_.outputs) {
      require(values_.contains(name), "nothing makes the output \"{}\"", name);
      require(std::ranges::count(graph_.outputs, name) == 1 &&
                  std::ranges::count(graph_.inputs, name, &GraphInput::name) == 0,
              "the output \"{}\" is also an input or another output; add an Identity", name);
      builder_.name = name;
      outputs.push_back(
          within("output \"" + name + "\"", [&] { return builder_.blob(values_.at(name)); }));
      ends.push_back(outputs.back().layer);
      result.output_sizes.push_back(outputs.back().sizes);
    }
    std::set<int> taken = layers_read_for(ends);
    for (size_t i = 0; i < ends.size(); ++i) {
      builder_.name = graph_.outputs[i];
      if (!taken.insert(ends[i]).second || ends[i] < std::ssize(graph_.inputs))
        ends[i] = builder_.layer("Split", {outputs[i]}).layer;
    }
    return ends;
  }

  Translation finish() {
    Translation result;
    const std::vector<int> ends = settle_outputs(result);
    const std::set<int> read = layers_read_for(ends);
    std::map<int, std::string> tops;
    std::set<std::string> names, top_names;
    for (int i = 0; i < std::ssize(graph_.inputs); ++i)
      top_names.insert(tops[i] = graph_.inputs[i].name);
    for (size_t i = 0; i < ends.size(); ++i) top_names.insert(tops[ends[i]] = graph_.outputs[i]);

    result.net.set_name(printable(graph_.name));
    for (int i = 0; i < std::ssize(builder_.layers); ++i) {
      if (!read.contains(i) && !tops.contains(i)) continue;
      const BuiltLayer& built = builder_.layers[i];
      proto::LayerParameter& layer = *result.net.add_layer() = built.config;
      // The older exporter's "/layer1/conv1/Conv" would be nested groups in an HDF5 file.
      std::string wish = printable(built.name.substr(built.name.starts_with('/') ? 1 : 0));
      std::ranges::replace(wish, '/', '.');
      layer.set_name(take_name(wish, names));
      if (!tops.contains(i)) tops[i] = take_name(layer.name(), top_names);
      layer.set_top(0, tops[i]);
      for (int j = 0; j < layer.bottom_size(); ++j)
        layer.set_bottom(j, tops.at(built.bottoms[j].layer));
      result.parameters.push_back(built.parameters);
    }
    for (int i = 0; i < std::ssize(graph_.inputs); ++i) {
      if (read.contains(i)) continue;
      proto::LayerParameter& silence = *result.net.add_layer();
      silence.set_name(take_name(result.net.layer(i).name() + ".unused", names));
      silence.set_type("Silence");
      silence.add_bottom(tops[i]);
      result.parameters.emplace_back();
    }
    return result;
  }

  const OperatorGraph& graph_;
  const std::vector<Operator> operators_;
  const int64_t batch_;
  Builder builder_;
  std::deque<Call> calls_;
  std::map<std::string, Value> values_;
  std::map<std::string, int64_t> symbols_;
  std::set<std::string> unknown_;
  std::map<std::string, std::vector<std::string>> refusals_;  // the nodes, by type and reason
};

}  // namespace

Translation translate(const OperatorGraph& graph, const std::vector<Dims>& sizes, Pinned pinned) {
  const QuietLog quiet;  // the layers give their warnings when the net is built, under their names
  return Translator(graph, sizes, pinned).run();
}

bool is_same_net(const Translation& a, const Translation& b) {
  const auto same_layer = [](const proto::LayerParameter& x, const proto::LayerParameter& y) {
    return x.type() == "Input" || x.SerializeAsString() == y.SerializeAsString();
  };
  const auto same_values = [](const SharedConstant& x, const SharedConstant& y) {
    return x == y || (x->sizes == y->sizes && x->floats == y->floats && x->integers == y->integers);
  };
  return std::ranges::equal(a.net.layer(), b.net.layer(), same_layer) &&
         std::ranges::equal(a.parameters, b.parameters, [&](const auto& x, const auto& y) {
           return std::ranges::equal(x, y, same_values);
         });
}

}  // namespace cortado::framework::onnx
