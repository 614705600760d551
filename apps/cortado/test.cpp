// cortado test: scores weights on each sample once, or on some batches.
#include "apps/cortado/commands.hpp"
#include "apps/cortado/output.hpp"
#include "framework/infer/confusion.hpp"
#include "framework/infer/evaluation.hpp"
#include "framework/infer/read_source.hpp"
#include "framework/log.hpp"
#include "framework/net/recording/image_source.hpp"
#include "framework/onnx/import.hpp"
#include "framework/study/precision_gain.hpp"

namespace cortado::app {

using namespace framework;

namespace {

// The blobs of scores and labels that a confusion matrix is made from.
std::vector<std::string> confusion_blobs(const proto::NetParameter& net) {
  const std::optional<int> layer = scoring_layer(net, /*labelled=*/true);
  if (!layer)
    fail("{}: the net has no SoftmaxWithLoss or Accuracy layer to tell its class scores by",
         net.origin());
  return {net.layer(*layer).bottom(0), net.layer(*layer).bottom(1)};
}

// 0 for each sample once.
int batches_to_run(const NetCore& net, const NetFlags& flags, bool by_class) {
  if (flags.whole_set || by_class) return 0;
  if (flags.iterations > 0) return flags.iterations;
  return WholeSet::suits(net) ? 0 : kUsualIterations;
}

void log_batch(const Pass& pass, int batch, Stream& stream) {
  for (const Score& score : scores_of(pass, pass.output_values(stream)))
    log_info(fmt::format("Batch {}, {} = {:g}", batch, score.output.name, score.value));
}

}  // namespace

void test(const NetFlags& flags) {
  require_outputs({flags.confusion});
  require(!flags.weights.empty() || brings_weights(flags.model),
          "name the weights to score with -weights");
  NetSource named = net_source(flags.model, flags.weights, proto::TEST, flags.run);
  // An ONNX model has layers of data only once it is given some.
  if (onnx::has_onnx_name(flags.model.empty() ? flags.weights : flags.model) && !flags.data.empty())
    named.overrides.values.try_emplace("test_data", flags.data);
  const ReadSource source(std::move(named), Fetch::if_no_weights);
  proto::NetParameter config = source.config;
  require(flags.data.empty() || std::ranges::count_if(config.layer(), reads_images) == 1,
          "-data needs a net with one Data or ImageData layer");
  const bool by_class = flags.per_class || !flags.confusion.empty();
  const auto blobs = by_class ? confusion_blobs(config) : std::vector<std::string>();
  const DataOptions data{.source = flags.data};
  const auto net = make_net(config, settled(run_options(flags.run), config), data);
  log_gain_of_auto(net->core());
  RunContext& context = *net->core().context;
  const int batches = batches_to_run(net->core(), flags, by_class);
  Evaluation evaluation(net->core(), batches, {blobs.begin(), blobs.end()});
  if (by_class) {
    const Dims& scores = evaluation.pass().sizes.at(blobs[0]);
    require(scores[0] == product(evaluation.pass().sizes.at(blobs[1])),
            "-per_class and -confusion need one label for each sample, but the scores are {}",
            to_string(scores));
  }
  context.prepare(batch_size(config), [&](int64_t batch, const RunOptions& options) {
    set_batch_size(config, batch);
    const auto smaller = make_net(config, options, data);
    const Evaluation probe(smaller->core(), 1);
    return smaller->core().context->compile();
  });
  source.load_into(*net, /*whole=*/true);

  if (const std::string uneven = evaluation.unevenness(); !uneven.empty())
    log_warning(uneven + "; leave out -iterations to score each once");
  log_info(batches > 0 ? fmt::format("Running for {} iterations.", batches)
                       : fmt::format("Running for {} samples.", net->core().feed()->epoch_size()));
  Confusion confusion(net->core().classes);
  int batch = 0;
  const Scores scores =
      evaluation
          .score([&](const Pass& pass, int64_t /*first*/, int64_t /*samples*/) {
            const auto read = [&](int i) {
              return pass.results->read(context.stream(), pass.blobs.at(blobs[i])).values;
            };
            if (by_class) confusion.add(read(0), read(1));
            if (batches > 0) log_batch(pass, batch++, context.stream());
            return true;
          })
          .value_or(Scores());
  log_info(fmt::format("Loss: {:g}", scores.loss));
  for (const Score& score : scores.outputs) log_info(score.text());
  if (flags.per_class) print(confusion.per_class());
  write_output(flags.confusion, [&](const auto& write) { confusion.write_csv(write); });
}

}  // namespace cortado::app
