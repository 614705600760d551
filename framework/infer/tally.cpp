#include "framework/infer/tally.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "framework/log.hpp"
#include "framework/net/classes.hpp"
#include "framework/spelling.hpp"

namespace cortado::framework {
namespace {

using data::Task;

// How often a class or tag was there, was predicted, and both.
struct Hits {
  double truly = 0, predicted = 0, both = 0;

  double precision() const { return both / std::max(predicted, 1.0); }
  double recall() const { return both / std::max(truly, 1.0); }
  double f1() const { return 2 * both / (truly + predicted); }
  double iou() const { return both / (truly + predicted - both); }
  bool came_up() const { return truly + predicted > 0; }
};

// Over the rows where it is a number.
double column_mean(const Measures& measures, size_t column) {
  double sum = 0, count = 0;
  for (const Measures::Row& row : measures.rows) {
    if (std::isnan(row.values[column])) continue;
    sum += row.values[column];
    ++count;
  }
  return sum / count;
}

// The mean, over the samples that have the tag, of the precision among those that score as high.
double average_precision(std::vector<std::pair<float, bool>> scored) {
  std::ranges::sort(scored, std::greater());
  double sum = 0, found = 0, counted = 0;
  for (size_t i = 0; i < scored.size(); ++i) {
    found += scored[i].second ? 1 : 0;
    if (i + 1 < scored.size() && scored[i + 1].first == scored[i].first) continue;
    sum += (found - std::exchange(counted, found)) * found / static_cast<double>(i + 1);
  }
  return sum / found;
}

data::Record plane_of(const Dims& scores, std::string labels) {
  data::Record plane{.sizes = {1, scores[2], scores[3]}};
  plane.own(std::move(labels));
  return plane;
}

}  // namespace

std::optional<Tally> Tally::of(const NetCore& net) {
  const std::optional<Head> head = labelled_head(net.config);
  if (!head) return std::nullopt;
  const Dims &scores = net.first_sizes.at(head->scores), &labels = net.first_sizes.at(head->labels);
  const std::optional<Task> task = head->task(scores, net.classes);
  if (!task) return std::nullopt;
  Tally tally(net, *head, *task);
  // A formula may have stretched the labels, or a later layer written over either blob.
  const int64_t each = head->kind == Head::softmax ? tally.columns() : 1;
  return product(scores) == each * product(labels) ? std::optional(tally) : std::nullopt;
}

Tally::Tally(const NetCore& net, Head head, Task task)
    : net_(&net), head_(std::move(head)), task_(task) {
  if (head_.axis < 0) head_.axis += static_cast<int>(net.first_sizes.at(head_.scores).size());
  if (task == Task::tags || task == Task::numbers) answers_.resize(columns());
}

int64_t Tally::columns() const {
  const Dims& sizes = net_->first_sizes.at(head_.scores);
  if (head_.kind == Head::softmax) return head_.axis < std::ssize(sizes) ? sizes[head_.axis] : 0;
  return task_ == Task::classes || task_ == Task::masks ? 2 : product(sizes) / sizes[0];
}

std::vector<std::string> Tally::names() const {
  std::vector<std::string> all(columns());
  for (int64_t label = 0; label < std::ssize(all); ++label)
    all[label] = class_name(net_->classes, label);
  return all;
}

std::vector<Mistake> Tally::add(const Pass& pass) {
  const auto read = [&](const std::string& blob) {
    return pass.results->read(net_->context->stream(), pass.blobs.at(blob));
  };
  const Array scores = read(head_.scores), labels = read(head_.labels);
  return answers_.empty() ? add_classes(scores, labels) : add_targets(scores, labels);
}

std::vector<Mistake> Tally::add_classes(const Array& scores, const Array& labels) {
  const bool binary = head_.kind == Head::sigmoid;
  const int64_t classes = columns(), planes = binary ? 1 : classes;
  const int64_t outer =
      binary ? scores.sizes[0] : product({scores.sizes.begin(), scores.sizes.begin() + head_.axis});
  const int64_t inner = std::ssize(labels.values) / outer;
  std::vector<Mistake> mistakes;
  for (int64_t n = 0; n < outer; ++n) {
    const auto score = [&](int64_t label, int64_t at) {
      const float value = scores.values[(n * planes + label % planes) * inner + at];
      return binary && label == 0 ? 0 : std::isnan(value) ? -INFINITY : value;
    };
    std::vector<int64_t> chosen(inner);
    for (int64_t label = 1; label < classes; ++label) {
      for (int64_t at = 0; at < inner; ++at) {
        if (score(label, at) > score(chosen[at], at)) chosen[at] = label;
      }
    }
    Confusion own;
    std::string truths(inner, static_cast<char>(data::kIgnoredLabel));
    for (int64_t at = 0; at < inner; ++at) {
      const float label = std::floor(labels.values[n * inner + at] + (binary ? 0.5F : 0));
      if (!(label >= 0 && label < classes) || head_.ignored == static_cast<int64_t>(label))
        continue;
      ++own[static_cast<int64_t>(label)][chosen[at]];
      truths[at] = static_cast<char>(static_cast<int64_t>(label));
    }
    // The commonest confusion stands for a mask.
    int64_t counted = 0, wrong = 0, most = 0, truth = 0, prediction = 0;
    for (const auto& [label, row] : own) {
      for (const auto& [predicted, count] : row) {
        confusion_[label][predicted] += count;
        counted += count;
        wrong += label != predicted ? count : 0;
        if (label != predicted && count > most)
          std::tie(most, truth, prediction) = std::tuple(count, label, predicted);
      }
    }
    if (wrong == 0) continue;
    Mistake mistake{.sample = n,
                    .truth = class_name(net_->classes, truth),
                    .prediction = class_name(net_->classes, prediction)};
    if (task_ == Task::masks) {
      mistake.error = static_cast<double>(wrong) / counted;
      mistake.true_mask = plane_of(scores.sizes, std::move(truths));
      mistake.predicted_mask = plane_of(scores.sizes, {chosen.begin(), chosen.end()});
    } else {
      mistake.error = score(prediction, 0) - score(truth, 0);
    }
    // In a sequence, a position is no sample.
    if (task_ == Task::masks || (inner == 1 && outer == scores.sizes[0]))
      mistakes.push_back(std::move(mistake));
  }
  return mistakes;
}

std::vector<Mistake> Tally::add_targets(const Array& scores, const Array& targets) {
  const std::vector<std::string> words = names();
  std::vector<Mistake> mistakes;
  for (int64_t n = 0; n < scores.sizes[0]; ++n) {
    std::vector<std::string> truth, prediction;
    double error = 0;
    for (size_t k = 0; k < words.size(); ++k) {
      const Answer answer{scores.values[n * words.size() + k],
                          targets.values[n * words.size() + k]};
      if (task_ == Task::tags && head_.ignored && std::floor(answer.truth) == *head_.ignored)
        continue;
      answers_[k].push_back(answer);
      if (task_ == Task::numbers) {
        truth.push_back(fmt::format("{} {:g}", words[k], answer.truth));
        prediction.push_back(fmt::format("{} {:.4g}", words[k], answer.given));
        error += std::abs(answer.given - answer.truth);
        continue;
      }
      const bool has = answer.truth >= 0.5F, given = answer.given >= 0;
      if (has) truth.push_back(words[k]);
      if (given) prediction.push_back(words[k]);
      if (has != given) error += 1 / (1 + std::exp(-std::abs(answer.given)));
    }
    if (error != 0) mistakes.push_back({n, error, join(truth), join(prediction)});
  }
  return mistakes;
}

Measures Tally::measures(Ranks& ranks) const {
  return answers_.empty() ? class_measures(ranks) : target_measures(ranks);
}

Measures Tally::class_measures(Ranks& ranks) const {
  std::vector<double> sums(3 * columns());  // the Hits of each class
  for (const auto& [label, row] : confusion_) {
    for (const auto& [predicted, count] : row) {
      sums[3 * label] += count;
      sums[3 * predicted + 1] += count;
      sums[3 * label + 2] += label == predicted ? count : 0;
    }
  }
  sums = ranks.sum(std::move(sums));
  Measures result{.columns = {"precision", "recall", "f1"}};
  if (task_ == Task::masks) result.columns.emplace_back("iou");
  double right = 0, all = 0;
  for (int64_t label = 0; label < columns(); ++label) {
    const Hits hits{sums[3 * label], sums[3 * label + 1], sums[3 * label + 2]};
    right += hits.both;
    all += hits.truly;
    if (!hits.came_up() || head_.ignored == label) continue;
    result.rows.push_back(
        {label, std::llround(hits.truly), {hits.precision(), hits.recall(), hits.f1()}});
    if (task_ == Task::masks) result.rows.back().values.push_back(hits.iou());
  }
  if (task_ == Task::masks) result.overall.emplace_back("mean_iou", column_mean(result, 3));
  result.overall.emplace_back("accuracy", right / all);
  for (size_t column = 0; column < 3; ++column)
    result.overall.emplace_back(result.columns[column], column_mean(result, column));
  return result;
}

Measures Tally::target_measures(Ranks& ranks) const {
  Measures result;
  for (int64_t label = 0; label < columns(); ++label) {
    const std::vector<Answer>& own = answers_[label];
    std::vector<Answer> answers;
    for (const std::string& bytes :
         ranks.gather({reinterpret_cast<const char*>(own.data()), own.size() * sizeof(Answer)})) {
      for (size_t at = 0; at < bytes.size(); at += sizeof(Answer))
        std::memcpy(&answers.emplace_back(), &bytes[at], sizeof(Answer));
    }
    if (task_ == Task::numbers) {
      double distances = 0, squares = 0;
      for (const auto& [given, truth] : answers) {
        distances += std::abs(double{given} - truth);
        squares += std::pow(double{given} - truth, 2);
      }
      const auto count = static_cast<double>(answers.size());
      result.rows.push_back(
          {label, std::ssize(answers), {distances / count, std::sqrt(squares / count)}});
      continue;
    }
    Hits hits;
    std::vector<std::pair<float, bool>> scored;
    for (const auto& [given, truth] : answers) {
      const double has = truth >= 0.5F ? 1 : 0, predicted = given >= 0 ? 1 : 0;
      hits = {hits.truly + has, hits.predicted + predicted, hits.both + has * predicted};
      scored.emplace_back(std::isnan(given) ? -INFINITY : given, has > 0);
    }
    if (hits.came_up())
      result.rows.push_back(
          {label,
           std::llround(hits.truly),
           {average_precision(std::move(scored)), hits.precision(), hits.recall(), hits.f1()}});
  }
  result.columns = {"average_precision", "precision", "recall", "f1"};
  if (task_ == Task::numbers) result.columns = {"mean_absolute_error", "root_mean_squared_error"};
  for (size_t column = 0; column < result.columns.size(); ++column)
    result.overall.emplace_back(result.columns[column], column_mean(result, column));
  if (task_ == Task::tags) result.overall[0].first = "mean_average_precision";
  return result;
}

}  // namespace cortado::framework
