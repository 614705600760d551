#include "framework/whole_set.hpp"

#include <algorithm>

#include "framework/config/net_config.hpp"
#include "framework/log.hpp"
#include "framework/progress.hpp"

namespace cortado::framework {

WholeSet::WholeSet(Net& net, const std::set<std::string>& blobs) : net_(net) {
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
  if (size_ >= batch_) passes_.push_back(net.record({.blobs = blobs}));
  if (const int64_t rest = size_ % batch_; rest > 0) {
    passes_.push_back(within(fmt::format("in the last batch, of {} samples", rest),
                             [&] { return net.record({.blobs = blobs, .samples = rest}); }));
  }
}

bool WholeSet::run(const Visit& visit) {
  Progress progress("Running", 0, size_, 1);
  for (int64_t first = 0; first < size_; first += batch_) {
    const int64_t samples = std::min(batch_, size_ - first);
    Pass& pass = samples == batch_ ? passes_.front() : passes_.back();
    net_.load(pass, {.pass = first / batch_});
    net_.runtime().run(*pass.program);
    net_.runtime().check_status();
    if (!visit(pass, first, samples)) return false;
    progress.update(first + samples);
  }
  return true;
}

std::optional<WholeSet::Means> WholeSet::score(const Visit& visit) {
  for (const Output& output : pass().outputs) {
    require(pass().blobs.at(output.name).sizes == passes_.back().blobs.at(output.name).sizes,
            "the output \"{}\" has values for each sample, so batches of two sizes cannot be "
            "averaged; give it to a Silence layer, or use a batch size that divides {}",
            output.name, size_);
  }
  Stream& stream = net_.runtime().stream();
  Means means;
  const bool finished = run([&](const Pass& ran, int64_t first, int64_t samples) {
    const double weight = static_cast<double>(samples) / size_;
    const std::vector<double> values = output_values(ran, stream);
    means.outputs.resize(values.size());
    for (size_t i = 0; i < values.size(); ++i) means.outputs[i] += weight * values[i];
    means.loss += weight * ran.results->read(stream, ran.loss).values[0];
    return visit(ran, first, samples);
  });
  return finished ? std::optional(means) : std::nullopt;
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
