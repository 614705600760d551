#include "framework/onnx/import/open_sizes.hpp"

#include <algorithm>
#include <charconv>

#include "framework/log.hpp"

namespace cortado::framework::onnx {
namespace {

constexpr int64_t kUsualSide = 224;

class InputSizes {
 public:
  InputSizes(const OperatorGraph& graph, Overrides& overrides)
      : graph_(graph), overrides_(overrides) {}

  bool has_open(bool batch) const {
    return std::ranges::any_of(graph_.inputs, [&](const GraphInput& input) {
      for (size_t axis = 0; axis < input.shape.size(); ++axis) {
        if (input.shape[axis].size == 0 && (axis == 0) == batch) return true;
      }
      return false;
    });
  }

  // With the open sizes but the batch multiplied by `factor`, plus `more`.
  std::vector<Dims> at(int64_t batch, int64_t factor = 1, int64_t more = 0) const {
    std::vector<Dims> all;
    for (const GraphInput& input : graph_.inputs) {
      Dims& sizes = all.emplace_back();
      for (const Extent& extent : input.shape) {
        const size_t axis = sizes.size();
        const bool side = input.shape.size() == 4 && axis >= 2;
        const std::string name = side                    ? (axis == 2 ? "height" : "width")
                                 : extent.symbol.empty() ? fmt::format("{}_{}", input.name, axis)
                                                         : extent.symbol;
        sizes.push_back(
            extent.size > 0 ? extent.size
            : axis == 0     ? batch
                        : factor * size_variable(overrides_, name, side ? kUsualSide : 0) + more);
      }
    }
    return all;
  }

 private:
  const OperatorGraph& graph_;
  Overrides& overrides_;
};

}  // namespace

int64_t parse_size(const std::string& text, const std::string& what) {
  int size = 0;
  const char* end = text.data() + text.size();
  require(std::from_chars(text.data(), end, size).ptr == end && size > 0,
          "{} is \"{}\", but must be a whole number above 0", what, text);
  return size;
}

int64_t size_variable(Overrides& overrides, const std::string& name, int64_t otherwise) {
  overrides.declared.insert(name);
  if (overrides.values.contains(name)) return parse_size(overrides.values.at(name), name);
  require(otherwise > 0, "it leaves a size open; give it with -set {}=NUMBER", name);
  return otherwise;
}

Translation translate_with_open_sizes(const OperatorGraph& graph, const std::string& path,
                                      Overrides& overrides) {
  const InputSizes sizes(graph, overrides);
  const bool open_batch = sizes.has_open(/*batch=*/true);
  // A batch of one can hide between any two axes.
  constexpr int64_t kTrialBatch = 2;
  Translation result = translate(graph, sizes.at(kTrialBatch));
  const auto holds_for = [&](const std::vector<Dims>& other, bool if_refused = false) {
    try {
      return is_same_net(result, translate(graph, other));
    } catch (const Error&) {
      return if_refused;
    }
  };
  const int64_t batch = open_batch ? size_variable(overrides, "batch", 1) : 1;
  if (open_batch && !holds_for(sizes.at(kTrialBatch + 1))) {
    log_warning(
        fmt::format("{}: its layers depend on the batch size, so it runs only with {}; "
                    "choose another with -set batch=NUMBER",
                    path, batch));
    return translate(graph, sizes.at(batch), Pinned::all);
  }
  // An odd size shows padding that follows the size. Many nets take none, and then refuse it
  // anyway.
  if (sizes.has_open(/*batch=*/false) &&
      !(holds_for(sizes.at(kTrialBatch, 2)) &&
        holds_for(sizes.at(kTrialBatch, 1, 1), /*if_refused=*/true))) {
    log_info(fmt::format("{}: its layers depend on the input's size, so it is imported for {}",
                         path, to_string(sizes.at(batch)[0])));
    result = translate(graph, sizes.at(kTrialBatch), Pinned::all_but_batch);
  }
  const std::vector<Dims> wanted = sizes.at(batch);
  for (int i = 0; i < std::ssize(wanted); ++i) {
    auto& shape = *result.net.mutable_layer(i)->mutable_input_param()->mutable_shape(0);
    if (!wanted[i].empty()) shape.set_dim(0, wanted[i][0]);
  }
  return result;
}

}  // namespace cortado::framework::onnx
