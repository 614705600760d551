#include "framework/study/comparison.hpp"

#include <algorithm>
#include <cmath>

#include "framework/config/net_config.hpp"
#include "framework/log_output.hpp"
#include "framework/spelling.hpp"
#include "framework/study/describe.hpp"
#include "framework/weights.hpp"

namespace cortado::framework {

namespace {

// Every blob and its gradient is kept on both sides, so the net's own batch is seldom affordable.
constexpr int64_t kUsualBatch = 8;
constexpr double kGrowth = 4, kSteepGrowth = 8;

// Layers whose result jumps when an input is rounded the other way, and those whose gradient does.
const std::set<std::string> kJumps = {"Accuracy", "ArgMax", "Threshold"};
const std::set<std::string> kKinks = {"AbsVal",    "Clip",  "ContrastiveLoss", "Eltwise",
                                      "HingeLoss", "PReLU", "Pooling",         "Reduction",
                                      "ReLU",      "SPP"};

// How much the layer may magnify the distance of its inputs. Those that divide by a spread or raise
// to a power do so more than sums of products.
double growth_of(const proto::LayerParameter& layer) {
  static const std::set<std::string> steep = {"BatchNorm", "Exp",   "Log",    "LRN",
                                              "MVN",       "Power", "Softmax"};
  return steep.contains(layer.type()) || layer.type().ends_with("Loss") ? kSteepGrowth : kGrowth;
}

// Gives the top of each in-place layer a name of its own, so that every layer's result can be kept.
proto::NetParameter with_distinct_tops(proto::NetParameter net) {
  std::map<std::string, std::string> latest;
  for (int i = 0; i < net.layer_size(); ++i) {
    proto::LayerParameter& layer = *net.mutable_layer(i);
    for (std::string& bottom : *layer.mutable_bottom()) {
      if (latest.contains(bottom)) bottom = latest[bottom];
    }
    for (std::string& top : *layer.mutable_top()) {
      const std::string name = latest.contains(top) ? fmt::format("{} #{}", top, i) : top;
      top = latest[top] = name;
    }
  }
  return net;
}

using Values = std::vector<float>;

// One side's step, run at construction.
class Side {
 public:
  Side(const proto::NetParameter& config, const RunOptions& options, const ReadSource& source,
       bool keeps)
      : net_(stand_in_net(config, options)), context_(*net_.core().context) {
    PassOptions wanted{.backward = config.state().phase() == proto::TRAIN, .loss_by_default = true};
    for (const proto::LayerParameter& layer : config.layer()) {
      if (keeps) wanted.blobs.insert(layer.top().begin(), layer.top().end());
    }
    const auto scaling = std::make_shared<Storage>();
    if (options.precision == Precision::fp16) {
      loss_scale_ = 256;  // as in training, or small gradients would vanish
      wanted.loss_scale = scaling->add(Tensor::packed(DataType::f32, {1}), {loss_scale_});
    }
    pass_ = net_.core().record(wanted);
    pass_.routine->use(scaling);
    context_.prepare();
    give_unit_variances(net_.core());
    loaded = source.load_into(net_, /*whole=*/false);
    net_.core().load(pass_, {});
    context_.run(*pass_.routine);
    context_.check_status();
    context_.parameters().gradient_state = {GradientState::kept};
  }

  LoadReport loaded;

  Values loss() { return read(pass_.loss); }
  Values blob(const std::string& name) { return read(pass_.blobs.at(name)); }
  Values gradient(const std::string& name) {
    return pass_.gradients.contains(name) ? unscaled(read(pass_.gradients.at(name))) : Values();
  }
  // All of a layer's, one after another.
  Values parameter_gradients(int layer) {
    Values all;
    for (const Parameter& parameter : net_.core().layers[layer].parameters) {
      if (!parameter.record->learns()) continue;
      const Values values = net_.gradient(parameter).values;
      all.insert(all.end(), values.begin(), values.end());
    }
    return unscaled(all);
  }

 private:
  Values read(const Tensor& tensor) {
    return pass_.results->read(context_.stream(), tensor).values;
  }
  Values unscaled(Values values) const {
    if (loss_scale_ != 1)
      for (float& value : values) value /= loss_scale_;
    return values;
  }

  Net net_;
  RunContext& context_;
  Pass pass_;
  float loss_scale_ = 1;
};

double squared_length(const Values& values) {
  double sum = 0;
  for (const double value : values) sum += std::isfinite(value) ? value * value : 0;
  return sum;
}

// The length of the difference over the length of the longer, whose square counts as `least` if it
// is less. Infinite if only one side is finite somewhere.
double distance(const Values& a, const Values& b, double least = 0) {
  double difference = 0, a_length = 0, b_length = 0;
  const float *x = a.data(), *y = b.data();
  for (const float* end = x + a.size(); x != end; ++x, ++y) {
    const double p = *x, q = *y;
    if (!std::isfinite(p + q)) {
      if (p == q || (std::isnan(p) && std::isnan(q))) continue;
      return INFINITY;
    }
    difference += (p - q) * (p - q);
    a_length += p * p;
    b_length += q * q;
  }
  return difference == 0 ? 0 : std::sqrt(difference / std::max({a_length, b_length, least}));
}

// What one layer's own rounding may add.
double rounding_of(Precision precision) {
  return precision == Precision::fp32 ? 1e-4 : precision == Precision::bf16 ? 0x1p-6 : 0x1p-8;
}

class Comparison {
 public:
  Comparison(const proto::NetParameter& net, Side& reference, double rounding,
             std::optional<double> limit)
      : net_(net), reference_(reference), rounding_(rounding), fixed_limit_(limit) {}

  void forward(Side& side) {
    for (const proto::LayerParameter& layer : net_.layer()) {
      double apart = 0;
      for (const std::string& top : layer.top())
        apart = std::max(apart, values_[top] = distance(side.blob(top), reference_.blob(top)));
      if (layer.top().empty() || kJumps.contains(layer.type())) continue;
      add(layer.name(), "forward", apart,
          rounding_ + growth_of(layer) * worst(values_, layer.bottom()));
    }
  }

  // A blob's gradient is the sum of its readers' parts, so it is judged at the first of them, by
  // what any of them is allowed.
  void backward(Side& side) {
    std::map<std::string, double> allowed;
    std::map<std::string, int> first_reader;
    for (int i = 0; i < net_.layer_size(); ++i) {
      for (const std::string& bottom : net_.layer(i).bottom()) first_reader.try_emplace(bottom, i);
    }
    for (int i = net_.layer_size() - 1; i >= 0; --i) {
      const proto::LayerParameter& layer = net_.layer(i);
      const double inputs = worst(values_, layer.bottom());
      const double limit = rounding_ +
                           growth_of(layer) * std::max(inputs, worst(gradients_, layer.top())) +
                           (kKinks.contains(layer.type()) ? flips(inputs) : 0);
      for (const std::string& bottom : layer.bottom()) {
        allowed[bottom] = std::max(allowed[bottom], limit);
        if (first_reader[bottom] != i) continue;
        const Values gradient = reference_.gradient(bottom);
        const double apart = gradients_[bottom] = distance(side.gradient(bottom), gradient);
        if (apart > 0 || std::ranges::any_of(gradient, [](float value) { return value != 0; }))
          add(layer.name(), "backward", apart, allowed[bottom]);
      }
      const Values gradients = reference_.parameter_gradients(i);
      if (gradients.empty()) continue;
      // They are sums over the tops' gradients, and may cancel to nothing but rounding, as a bias's
      // does before a normalisation. So they are measured against their terms too.
      auto& [apart, terms] = parameters_[i];
      for (const std::string& top : layer.top()) terms += squared_length(reference_.gradient(top));
      apart = distance(side.parameter_gradients(i), gradients, terms);
      add(layer.name(), "parameter gradients", apart, limit);
    }
  }

  // Keeping a blob rules out the fusions that would remove it. So the step is also run as training
  // would run it, where only the loss and the parameters' gradients can be seen.
  void fused(Side& kept, Side& side) {
    const Values loss = reference_.loss();
    double values = 0;
    for (const proto::LayerParameter& layer : net_.layer()) {
      if (!kJumps.contains(layer.type())) values = std::max(values, worst(values_, layer.top()));
    }
    add("the objective", "fused step", distance(side.loss(), loss),
        rounding_ + kSteepGrowth * std::max(values, distance(kept.loss(), loss)));
    for (const auto& [i, earlier] : parameters_) {
      const auto [apart, terms] = earlier;
      add(net_.layer(i).name(), "parameter gradients, fused step",
          distance(side.parameter_gradients(i), reference_.parameter_gradients(i), terms),
          2 * apart + flips(values));
    }
  }

  std::vector<Distance> distances;

 private:
  template <class Names>
  static double worst(std::map<std::string, double>& distances, const Names& names) {
    double most = 0;
    for (const std::string& name : names) most = std::max(most, distances[name]);
    return most;
  }
  // Inputs this far apart put about that share of them on the other side of a kink.
  double flips(double inputs) const { return 2 * std::sqrt(rounding_ + inputs); }

  void add(const std::string& layer, const std::string& result, double apart, double limit) {
    distances.push_back({layer, result, apart, fixed_limit_.value_or(limit)});
  }

  const proto::NetParameter& net_;
  Side& reference_;
  double rounding_;
  std::optional<double> fixed_limit_;
  std::map<std::string, double> values_, gradients_;  // distances, by blob
  // By layer, the last first: the distance, and the squared length of the terms.
  std::map<int, std::pair<double, double>, std::greater<>> parameters_;
};

}  // namespace

bool Distance::parts() const { return distance > limit || std::isinf(distance); }

RunSettings reference_settings(const RunSettings& own, const std::string& against) {
  RunSettings run = own;
  run.cpu = run.no_fusion = true;
  run.tune = false;
  run.gpu = run.engine = "";
  run.precision = "fp32";
  run.memory_limit = 0;
  for (const std::string& word : split_commas(against)) {
    if (word == "cpu" || word == "gpu") {
      run.gpu = word == "cpu" ? "" : own.gpu.empty() ? "0" : own.gpu;
    } else if (word == "fp32" || word == "tf32" || word == "bf16" || word == "fp16" ||
               word == "auto") {
      run.precision = word;
    } else {
      run.engine += word + ",";
    }
  }
  return run;
}

StepComparison compare_step(const StudySettings& settings, const RunSettings& reference,
                            std::optional<double> limit) {
  StudySettings other = settings;
  other.run = reference;
  Subject first(settings), second(other);
  for (Subject* subject : {&first, &second}) {
    if (settings.run.batch == 0 && batch_size(subject->net) > kUsualBatch)
      set_batch_size(subject->net, kUsualBatch);
    // This checks the net as it was written, and the names of the engines.
    TimedStep step(subject->net, subject->options);
    describe(*subject, step);
  }
  std::optional<QuietLog> quiet(std::in_place);  // the warnings would only be repeated
  const proto::NetParameter net = with_distinct_tops(first.net);
  Side plain(net, second.options, first.source, true);
  Side kept(net, first.options, first.source, true);
  Comparison comparison(
      net, plain,
      std::max(rounding_of(first.options.precision), rounding_of(second.options.precision)), limit);
  comparison.forward(kept);
  if (net.state().phase() == proto::TRAIN) comparison.backward(kept);
  Side fused(net, first.options, first.source, false);
  comparison.fused(kept, fused);
  quiet.reset();
  if (!settings.weights.empty()) log_report(kept.loaded);
  return {first.name(), first.config(), second.config(), comparison.distances};
}

}  // namespace cortado::framework
