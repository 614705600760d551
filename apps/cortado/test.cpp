// cortado test: scores weights on some batches, or on each sample once.
#include <cstdio>

#include "apps/cortado/classes.hpp"
#include "apps/cortado/setup.hpp"
#include "apps/cortado/study/output.hpp"
#include "apps/cortado/trained_weights.hpp"
#include "framework/log.hpp"
#include "framework/solver.hpp"
#include "framework/infer/whole_set.hpp"

namespace cortado::app {

using namespace framework;

namespace {

// The blobs of scores and labels that a confusion matrix is made from.
std::vector<std::string> confusion_blobs(const proto::NetParameter& net) {
  const proto::LayerParameter& layer = net.layer(scoring_layer(net, /*labelled=*/true));
  return {layer.bottom(0), layer.bottom(1)};
}

void test_whole_set(Net& net, WholeSet& all, const std::vector<std::string>& blobs,
                    const NetFlags& flags) {
  if (!blobs.empty()) {
    const Dims &scores = all.pass().sizes.at(blobs[0]), &labels = all.pass().sizes.at(blobs[1]);
    require(scores[0] == product(labels),
            "-per_class and -confusion need one label for each sample, but the scores are {}",
            to_string(scores));
  }
  log_info(fmt::format("Running for {} samples.", all.size()));
  Confusion confusion(net.class_names());
  const auto means = all.score([&](const Pass& pass, int64_t /*first*/, int64_t /*samples*/) {
    const auto read = [&](int i) {
      return pass.results->read(net.runtime().stream(), pass.blobs.at(blobs[i])).values;
    };
    if (!blobs.empty()) confusion.add(read(0), read(1));
    return true;
  });
  log_info(fmt::format("Loss: {:g}", means->loss));
  auto mean = means->outputs.begin();
  for (const Output& output : all.pass().outputs) {
    for (int64_t i = 0; i < all.pass().blobs.at(output.name).count(); ++i, ++mean) {
      log_info(fmt::format("{} = {:g}{}", output.name, *mean, weighted_suffix(output, *mean)));
    }
  }
  if (flags.per_class) std::fputs(confusion.per_class().c_str(), stdout);
  if (!flags.confusion.empty()) write_output(flags.confusion, confusion.csv());
}

}  // namespace

void test(const NetFlags& flags) {
  require_outputs({flags.confusion});
  proto::NetParameter config = read_model(flags.model, proto::TEST, flags.run);
  require(!flags.weights.empty(), "name the weights to score with -weights");
  adopt_class_names(config, split_commas(flags.weights));
  const bool by_class = flags.per_class || !flags.confusion.empty();
  const auto blobs = by_class ? confusion_blobs(config) : std::vector<std::string>();
  Net net(config, std::make_shared<Runtime>(run_options(flags.run, config)));
  std::optional<WholeSet> all;
  if (flags.whole_set || by_class) {
    all.emplace(net, std::set(blobs.begin(), blobs.end()));
  } else {
    net.forward_pass();
  }
  prepare_within_memory(net.runtime(), batch_size(config),
                        [&](int64_t batch, const RunOptions& options) {
                          set_batch_size(config, batch);
                          Net smaller(config, std::make_shared<Runtime>(options));
                          smaller.forward_pass();
                          return smaller.runtime().compile();
                        });
  load_trained_weights(net, flags.weights, config);
  if (all) return test_whole_set(net, *all, blobs, flags);

  log_info(fmt::format("Running for {} iterations.", flags.iterations));
  double loss = 0;
  std::map<std::string, std::vector<double>> sums;
  for (int i = 0; i < flags.iterations; ++i) {
    loss += net.forward();
    for (const Output& output : net.outputs()) {
      const std::vector<float> values = net.blob(output.name).values;
      std::vector<double>& sum = sums[output.name];
      sum.resize(values.size());
      for (size_t j = 0; j < values.size(); ++j) {
        sum[j] += values[j];
        log_info(fmt::format("Batch {}, {} = {:g}", i, output.name, values[j]));
      }
    }
  }
  log_info(fmt::format("Loss: {:g}", loss / flags.iterations));
  for (const Output& output : net.outputs()) {
    for (const double sum : sums[output.name]) {
      const double mean = sum / flags.iterations;
      log_info(fmt::format("{} = {:g}{}", output.name, mean, weighted_suffix(output, mean)));
    }
  }
}

}  // namespace cortado::app
