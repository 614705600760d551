#include "framework/infer/answers.hpp"

#include <nlohmann/json.hpp>
#include <numeric>

#include "data/files.hpp"
#include "data/formats/npy.hpp"
#include "data/outputs.hpp"
#include "framework/log.hpp"
#include "framework/quoting.hpp"

namespace cortado::framework {
namespace {

using Source = proto::SourceParameter;

const char* list_word(Source::Task task) {
  return task == Source::TAGS ? "tags" : task == Source::NUMBERS ? "numbers" : "classes";
}

const char* value_word(Source::Task task) {
  return task == Source::NUMBERS ? "value" : task == Source::MASKS ? "share" : "probability";
}

}  // namespace

float Answer::value(int64_t label) const {
  return found.task == Source::NUMBERS ? found.numbers[label] : found.probabilities[label];
}

std::vector<int64_t> labels_to_show(const Prediction& found, int top, double threshold) {
  if (found.task == Source::CLASSES) return found.top(top);
  std::vector<int64_t> labels(found.numbers.size());
  std::iota(labels.begin(), labels.end(), 0);
  for (const int64_t label : found.top(std::ssize(found.probabilities))) {
    const float value = found.probabilities[label];
    if (found.task == Source::TAGS ? value >= threshold : value > 0) labels.push_back(label);
  }
  return labels;
}

std::string answer_json(const Answer& answer, bool first) {
  nlohmann::ordered_json entry = {{"file", answer.found.file}};
  if (!answer.mask_file.empty()) entry["mask"] = answer.mask_file;
  auto& list = entry[list_word(answer.found.task)] = nlohmann::ordered_json::array();
  for (const int64_t label : answer.labels)
    list.push_back({{"name", answer.found.class_names[label]},
                    {"label", label},
                    {value_word(answer.found.task), answer.value(label)}});
  return (first ? "{\"version\":1,\"predictions\":[\n" : ",\n") +
         entry.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

// An image with no tags has a row with its name alone.
std::string answer_csv(const Answer& answer, bool first) {
  const bool masks = !answer.mask_file.empty();
  const std::string file = csv_field(answer.found.file);
  std::string text = first ? fmt::format("file,rank,name,label,{}{}\n",
                                         value_word(answer.found.task), masks ? ",mask" : "")
                           : "";
  int rank = 0;
  for (const int64_t label : answer.labels) {
    text +=
        fmt::format("{},{},{},{},{}{}\n", file, ++rank, csv_field(answer.found.class_names[label]),
                    label, answer.value(label), masks ? "," + csv_field(answer.mask_file) : "");
  }
  return answer.labels.empty() ? text + file + ",,,,\n" : text;
}

std::exception_ptr skipped_in(const std::function<void()>& run) {
  try {
    run();
  } catch (const SkippedImages&) {
    return std::current_exception();
  }
  return nullptr;
}

void write_embeddings(const NetSource& source, const RunOptions& options, const std::string& blob,
                      const std::vector<std::string>& paths, const std::string& npy) {
  constexpr std::string_view kExtension = ".npy";
  require(npy.ends_with(kExtension), "-out {} should end in .npy", npy);
  const std::string list = npy.substr(0, npy.size() - kExtension.size()) + ".files.txt";
  for (const std::string& output : {npy, list}) {
    data::declare_output(output);
    data::require_writable(output);
  }
  std::exception_ptr skipped;
  std::string names;
  Dims shape = {0};
  data::write_npy(npy, [&](const data::AddRow& add_row) {
    const auto take = [&](const Embedding& found) {
      add_row(found.sizes, found.values);
      names += printable(found.file) + "\n";
      if (shape[0]++ == 0) shape.insert(shape.end(), found.sizes.begin(), found.sizes.end());
    };
    skipped = skipped_in([&] { embed(source, options, blob, images_in(paths), take); });
  });
  data::write_file(list, names);
  log_info(
      fmt::format("Wrote {} values to {}, and each row's file to {}", to_string(shape), npy, list));
  if (skipped) std::rethrow_exception(skipped);
}

}  // namespace cortado::framework
