#include "framework/infer/evaluation.hpp"

#include "framework/log.hpp"

namespace cortado::framework {

Evaluation::Evaluation(NetCore& net, int batches, const std::set<std::string>& blobs)
    : net_(net), batches_(batches) {
  if (batches == 0) {
    whole_set_.emplace(net, blobs);
  } else {
    pass_ = net.record({.frozen = true, .blobs = blobs});
  }
}

std::string Evaluation::unevenness() const {
  const data::Feed* feed = net_.feed();
  const int64_t size = feed != nullptr ? feed->epoch_size() : 0;
  if (size == 0 || batches_ * feed->batch_size() % size == 0) return "";
  return fmt::format("a test reads {} samples, but there are {}", batches_ * feed->batch_size(),
                     size);
}

std::optional<Scores> Evaluation::score(const WholeSet::Visit& visit, int64_t earlier_tests) {
  if (whole_set_) return whole_set_->score(visit);
  RunContext& context = *net_.context;
  Ranks& ranks = context.ranks();
  const int64_t first = earlier_tests * batches_, end = first + batches_;
  const int64_t samples = net_.feed() != nullptr ? net_.feed()->batch_size() : 1;
  std::vector<double> means(pass_.output_count());
  double loss = 0;
  for (int64_t turn = first / ranks.count(); turn * ranks.count() < end; ++turn) {
    const int64_t batch = ranks.batch_of(turn);
    const bool ours = batch >= first && batch < end;
    ranks.together([&] {
      if (!ours) return;
      net_.load(pass_, {.pass = turn});
      context.run(*pass_.routine);
      context.check_status();
      const std::vector<double> values = pass_.output_values(context.stream());
      for (size_t i = 0; i < values.size(); ++i) means[i] += values[i] / batches_;
      loss += double{pass_.loss_value(context.stream())} / batches_;
    });
    if (!visit(pass_, batch * samples, ours ? samples : 0)) return std::nullopt;
  }
  return Scores{scores_of(pass_, ranks.sum(means)), ranks.sum({loss})[0]};
}

}  // namespace cortado::framework
