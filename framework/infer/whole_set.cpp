#include "framework/infer/whole_set.hpp"

#include <algorithm>
#include <cmath>

#include "data/feed/feed.hpp"
#include "framework/config/net_text.hpp"
#include "framework/log.hpp"
#include "framework/progress.hpp"

namespace cortado::framework {

std::string Score::name() const {
  return index ? fmt::format("{}[{}]", output.name, *index) : output.name;
}

std::string Score::text() const {
  const std::string plain = fmt::format("{} = {:g}", output.name, value);
  if (output.loss_weight == 0) return plain;
  return fmt::format("{} (* {:g} = {:g} loss)", plain, output.loss_weight,
                     output.loss_weight * value);
}

std::vector<Score> scores_of(const Pass& pass, const std::vector<double>& values) {
  std::vector<Score> scores;
  for (const Output& output : pass.outputs) {
    const int64_t count = pass.blobs.at(output.name).count();
    for (int64_t i = 0; i < count; ++i)
      scores.push_back(
          {output, count > 1 ? std::optional(i) : std::nullopt, values[scores.size()]});
  }
  return scores;
}

bool WholeSet::suits(const NetCore& net) {
  const data::Feed* first = net.feed();
  return first != nullptr && first->epoch_size() > 0 &&
         std::ranges::all_of(net.layers, [&](const LayerState& layer) {
           return !layer.feed || (layer.feed->epoch_size() == first->epoch_size() &&
                                  layer.feed->batch_size() == first->batch_size());
         });
}

WholeSet::WholeSet(NetCore& net, std::set<std::string> blobs) : net_(net) {
  require(net.feed() != nullptr && net.feed()->epoch_size() > 0,
          "{}: the net reads no data set, so it cannot cover one; give a number of batches",
          net.config.origin());
  size_ = net.feed()->epoch_size();
  batch_ = net.feed()->batch_size();
  for (int i = 0; i < net.config.layer_size(); ++i) {
    const auto& feed = net.layers[i].feed;
    if (!feed) continue;
    require(feed->epoch_size() == size_ && feed->batch_size() == batch_,
            "{}: it has {} samples in batches of {}, but the first data layer has {} in batches "
            "of {}; make them agree to test each sample once",
            place_of(net.config.layer(i)), feed->epoch_size(), feed->batch_size(), size_, batch_);
  }
  find_selective_outputs();
  for (const auto& [name, output] : selective_) blobs.insert(output.labels);
  if (size_ >= batch_) passes_.push_back(net.record({.frozen = true, .blobs = blobs}));
  if (const int64_t rest = size_ % batch_; rest > 0) {
    try {
      passes_.push_back(net.record({.frozen = true, .blobs = blobs, .samples = rest}));
    } catch (const Error& error) {
      fail(
          "in the last batch, of {} samples: {}. Use a batch size that divides {}, or give a "
          "number of batches",
          rest, error.what(), size_);
    }
  }
}

void WholeSet::find_selective_outputs() {
  for (const proto::LayerParameter& layer : net_.config.layer()) {
    if (layer.bottom_size() < 2 || layer.top_size() == 0) continue;
    Selective output{layer.bottom(1)};
    const proto::LossParameter& loss = layer.loss_param();
    if (layer.type() == "Accuracy") {
      const proto::AccuracyParameter& accuracy = layer.accuracy_param();
      if (accuracy.has_ignore_label()) output.ignored = accuracy.ignore_label();
      if (layer.top_size() == 2) selective_[layer.top(1)] = {output.labels, output.ignored, true};
    } else if (layer.type() != "DiceLoss") {
      const bool valid_by_default =
          layer.type() == "SoftmaxWithLoss" || layer.type() == "InfogainLoss";
      const bool valid = loss.has_normalization()
                             ? loss.normalization() == proto::LossParameter::VALID
                         : loss.has_normalize() ? loss.normalize()
                                                : valid_by_default;
      if (valid && loss.has_ignore_label()) output.ignored = loss.ignore_label();
      if (valid && layer.type() == "SoftmaxWithLoss")
        output.class_weights.assign(loss.class_weight().begin(), loss.class_weight().end());
    }
    if (output.ignored || !output.class_weights.empty()) selective_[layer.top(0)] = output;
  }
}

std::vector<double> WholeSet::weights_of(const Pass& pass, const std::string& output,
                                         int64_t samples) const {
  const auto found = selective_.find(output);
  std::vector<double> weights(pass.blobs.at(output).count(),
                              found == selective_.end() ? samples : 0);
  if (found == selective_.end()) return weights;
  const Selective& rule = found->second;
  const Array labels = pass.results->read(net_.context->stream(), pass.blobs.at(rule.labels));
  for (const float label : labels.values) {
    if (rule.ignored && std::floor(label) == *rule.ignored) continue;
    const auto index = static_cast<size_t>(label);
    weights.at(rule.by_class ? index : 0) +=
        rule.class_weights.empty() ? 1 : rule.class_weights.at(index);
  }
  return weights;
}

bool WholeSet::run(const Visit& visit) {
  Progress progress("Running", 0, size_, 1);
  const Ranks& ranks = net_.context->ranks();
  for (int64_t turn = 0; turn * ranks.count() * batch_ < size_; ++turn) {
    const int64_t first = std::min(ranks.batch_of(turn) * batch_, size_);
    const int64_t samples = std::min(batch_, size_ - first);
    Pass& pass = samples == batch_ ? passes_.front() : passes_.back();
    if (samples > 0) {
      net_.load(pass, {.pass = turn});
      net_.context->run(*pass.routine);
      net_.context->check_status();
    }
    if (!visit(pass, first, samples)) return false;
    progress.update(first + samples);
  }
  return true;
}

std::optional<Scores> WholeSet::score(const Visit& visit) {
  Scores scores{scores_of(pass(), std::vector<double>(pass().output_count()))};
  std::erase_if(scores.outputs, [&](const Score& score) {
    const std::string& name = score.output.name;
    const bool varies = pass().blobs.at(name).sizes != passes_.back().blobs.at(name).sizes;
    if (varies && score.index == 0)
      log_warning(
          fmt::format("The output \"{}\" has values for each sample, so it has no mean", name));
    return varies;
  });
  Stream& stream = net_.context->stream();
  std::vector<double> sums(scores.outputs.size()), totals = sums, by_sample = sums;
  const bool finished = run([&](const Pass& ran, int64_t first, int64_t samples) {
    const double share = static_cast<double>(samples) / size_;
    for (size_t i = 0; samples > 0 && i < sums.size();) {
      const std::string& name = scores.outputs[i].output.name;
      const Array values = ran.results->read(stream, ran.blobs.at(name));
      const std::vector<double> weights = weights_of(ran, name, samples);
      for (size_t j = 0; j < weights.size(); ++j, ++i) {
        sums[i] += weights[j] * values.values[j];
        totals[i] += weights[j];
        by_sample[i] += share * values.values[j];
      }
    }
    if (samples > 0) scores.loss += share * ran.loss_value(stream);
    return visit(ran, first, samples);
  });
  if (!finished) return std::nullopt;
  Ranks& ranks = net_.context->ranks();
  for (std::vector<double>* all : {&sums, &totals, &by_sample}) *all = ranks.sum(*all);
  scores.loss = ranks.sum({scores.loss})[0];
  for (size_t i = 0; i < sums.size(); ++i) {
    Score& score = scores.outputs[i];
    score.value = totals[i] > 0 ? sums[i] / totals[i] : 0;
    // The objective took this term by sample, where it should have gone by scored label.
    if (selective_.contains(score.output.name))
      scores.loss += score.output.loss_weight * (score.value - by_sample[i]);
  }
  return scores;
}

}  // namespace cortado::framework
