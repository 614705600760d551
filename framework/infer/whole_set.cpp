#include "framework/infer/whole_set.hpp"

#include <algorithm>
#include <cmath>

#include "data/feed/feed.hpp"
#include "framework/config/net_config.hpp"
#include "framework/log.hpp"
#include "framework/progress.hpp"

namespace cortado::framework {

WholeSet::WholeSet(Net& net, std::set<std::string> blobs) : net_(net) {
  require(net.feed() != nullptr && net.feed()->epoch_size() > 0,
          "{}: the net reads no data set, so it cannot cover one; give a number of batches",
          net.config().origin());
  size_ = net.feed()->epoch_size();
  batch_ = net.feed()->batch_size();
  for (int i = 0; i < net.config().layer_size(); ++i) {
    const auto& feed = net.layers()[i].feed;
    if (!feed) continue;
    require(feed->epoch_size() == size_ && feed->batch_size() == batch_,
            "{}: it has {} samples in batches of {}, but the first data layer has {} in batches "
            "of {}; make them agree to test each sample once",
            place_of(net.config().layer(i)), feed->epoch_size(), feed->batch_size(), size_, batch_);
  }
  find_selective_outputs();
  for (const auto& [name, output] : selective_) blobs.insert(output.labels);
  if (size_ >= batch_) passes_.push_back(net.record({.blobs = blobs}));
  if (const int64_t rest = size_ % batch_; rest > 0) {
    passes_.push_back(within(fmt::format("in the last batch, of {} samples", rest),
                             [&] { return net.record({.blobs = blobs, .samples = rest}); }));
  }
}

void WholeSet::find_selective_outputs() {
  for (const proto::LayerParameter& layer : net_.config().layer()) {
    if (layer.bottom_size() < 2 || layer.top_size() == 0) continue;
    Selective output{layer.bottom(1)};
    const proto::LossParameter& loss = layer.loss_param();
    if (layer.type() == "Accuracy") {
      const proto::AccuracyParameter& accuracy = layer.accuracy_param();
      if (accuracy.has_ignore_label()) output.ignored = accuracy.ignore_label();
      if (layer.top_size() == 2) selective_[layer.top(1)] = {output.labels, output.ignored, true};
    } else if (loss.has_ignore_label()) {
      const bool valid_by_default =
          layer.type() == "SoftmaxWithLoss" || layer.type() == "InfogainLoss";
      const bool valid = loss.has_normalization()
                             ? loss.normalization() == proto::LossParameter::VALID
                         : loss.has_normalize() ? loss.normalize()
                                                : valid_by_default;
      if (valid) output.ignored = loss.ignore_label();
    }
    if (output.ignored) selective_[layer.top(0)] = output;
  }
}

std::vector<double> WholeSet::weights_of(const Pass& pass, int64_t samples) const {
  std::vector<double> weights;
  for (const Output& output : pass.outputs) {
    const size_t first = weights.size(), count = pass.blobs.at(output.name).count();
    const auto found = selective_.find(output.name);
    weights.resize(first + count, found == selective_.end() ? samples : 0);
    if (found == selective_.end()) continue;
    const Selective& rule = found->second;
    const Array labels = pass.results->read(net_.runtime().stream(), pass.blobs.at(rule.labels));
    for (const float label : labels.values) {
      if (rule.ignored && std::floor(label) == *rule.ignored) continue;
      ++weights.at(first + (rule.by_class ? static_cast<size_t>(label) : 0));
    }
  }
  return weights;
}

bool WholeSet::run(const Visit& visit) {
  Progress progress("Running", 0, size_, 1);
  const Ranks& ranks = net_.runtime().ranks();
  for (int64_t turn = 0; turn * ranks.count() * batch_ < size_; ++turn) {
    const int64_t first = std::min(ranks.batch_of(turn) * batch_, size_);
    const int64_t samples = std::min(batch_, size_ - first);
    Pass& pass = samples == batch_ ? passes_.front() : passes_.back();
    if (samples > 0) {
      net_.load(pass, {.pass = turn});
      net_.runtime().run(*pass.program);
      net_.runtime().check_status();
    }
    if (!visit(pass, first, samples)) return false;
    progress.update(first + samples);
  }
  return true;
}

std::optional<OutputMeans> WholeSet::score(const Visit& visit) {
  for (const Output& output : pass().outputs) {
    require(pass().blobs.at(output.name).sizes == passes_.back().blobs.at(output.name).sizes,
            "the output \"{}\" has values for each sample, so batches of two sizes cannot be "
            "averaged; give it to a Silence layer, or use a batch size that divides {}",
            output.name, size_);
  }
  Stream& stream = net_.runtime().stream();
  OutputMeans means{std::vector<double>(output_count(pass()))};
  std::vector<double> totals = means.outputs, by_sample = means.outputs;
  const bool finished = run([&](const Pass& ran, int64_t first, int64_t samples) {
    if (samples == 0) return visit(ran, first, samples);
    const double share = static_cast<double>(samples) / size_;
    const std::vector<double> values = output_values(ran, stream),
                              weights = weights_of(ran, samples);
    for (size_t i = 0; i < values.size(); ++i) {
      means.outputs[i] += weights[i] * values[i];
      totals[i] += weights[i];
      by_sample[i] += share * values[i];
    }
    means.loss += share * ran.results->read(stream, ran.loss).values[0];
    return visit(ran, first, samples);
  });
  if (!finished) return std::nullopt;
  Ranks& ranks = net_.runtime().ranks();
  for (std::vector<double>* sums : {&means.outputs, &totals, &by_sample}) *sums = ranks.sum(*sums);
  means.loss = ranks.sum({means.loss})[0];
  size_t i = 0;
  for (const Output& output : pass().outputs) {
    for (const size_t end = i + pass().blobs.at(output.name).count(); i < end; ++i) {
      means.outputs[i] /= std::max(totals[i], 1.0);
      // The objective took this term by sample, where it should have gone by scored label.
      if (selective_.contains(output.name))
        means.loss += output.loss_weight * (means.outputs[i] - by_sample[i]);
    }
  }
  return means;
}

size_t output_count(const Pass& pass) {
  size_t count = 0;
  for (const Output& output : pass.outputs) count += pass.blobs.at(output.name).count();
  return count;
}

std::vector<double> output_values(const Pass& pass, Stream& stream) {
  std::vector<double> values;
  for (const Output& output : pass.outputs) {
    const Array array = pass.results->read(stream, pass.blobs.at(output.name));
    values.insert(values.end(), array.values.begin(), array.values.end());
  }
  return values;
}

}  // namespace cortado::framework
