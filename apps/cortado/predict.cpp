// cortado predict: prints the classes, tags or numbers of images, or writes their masks or
// embeddings.
#include <unistd.h>

#include <exception>
#include <nlohmann/json.hpp>
#include <numeric>

#include "apps/cortado/commands.hpp"
#include "apps/cortado/output.hpp"
#include "data/formats/npy.hpp"
#include "data/outputs.hpp"
#include "framework/infer/mask_files.hpp"
#include "framework/log_output.hpp"
#include "framework/quoting.hpp"

namespace cortado::app {

using namespace framework;

namespace {

using Source = proto::SourceParameter;

// What is shown of a prediction.
struct Shown {
  const Prediction& found;
  std::vector<int64_t> labels;
  std::string mask_file;

  // The words for the list and for its values.
  const char* list() const {
    return found.task == Source::TAGS      ? "tags"
           : found.task == Source::NUMBERS ? "numbers"
                                           : "classes";
  }
  const char* kind() const {
    return found.task == Source::NUMBERS ? "value"
           : found.task == Source::MASKS ? "share"
                                         : "probability";
  }
  float value(int64_t label) const {
    return found.task == Source::NUMBERS ? found.numbers[label] : found.probabilities[label];
  }
};

std::vector<int64_t> labels_to_show(const Prediction& found, const PredictFlags& flags) {
  if (found.task == Source::CLASSES) return found.top(flags.top);
  std::vector<int64_t> labels(found.numbers.size());
  std::iota(labels.begin(), labels.end(), 0);
  for (const int64_t label : found.top(std::ssize(found.probabilities))) {
    const float value = found.probabilities[label];
    if (found.task == Source::TAGS ? value >= flags.threshold : value > 0) labels.push_back(label);
  }
  return labels;
}

std::string as_json(const Shown& shown, bool first) {
  nlohmann::ordered_json entry = {{"file", shown.found.file}};
  if (!shown.mask_file.empty()) entry["mask"] = shown.mask_file;
  auto& list = entry[shown.list()] = nlohmann::ordered_json::array();
  for (const int64_t label : shown.labels)
    list.push_back({{"name", shown.found.class_names[label]},
                    {"label", label},
                    {shown.kind(), shown.value(label)}});
  return (first ? "{\"version\":1,\"predictions\":[\n" : ",\n") +
         entry.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

// An image with no tags has a row with its name alone.
std::string as_csv(const Shown& shown, bool first) {
  const bool masks = !shown.mask_file.empty();
  const std::string file = csv_field(shown.found.file);
  std::string text =
      first ? fmt::format("file,rank,name,label,{}{}\n", shown.kind(), masks ? ",mask" : "") : "";
  int rank = 0;
  for (const int64_t label : shown.labels) {
    text +=
        fmt::format("{},{},{},{},{}{}\n", file, ++rank, csv_field(shown.found.class_names[label]),
                    label, shown.value(label), masks ? "," + csv_field(shown.mask_file) : "");
  }
  return shown.labels.empty() ? text + file + ",,,,\n" : text;
}

std::string as_text(const Shown& shown, bool /*first*/) {
  std::string text =
      printable(shown.found.file + (shown.mask_file.empty() ? "" : " -> " + shown.mask_file)) +
      "\n";
  for (const int64_t label : shown.labels) {
    const std::string name = printable(shown.found.class_names[label]);
    text += shown.found.task == Source::NUMBERS
                ? fmt::format("  {:g}  {}\n", shown.value(label), name)
                : fmt::format("  {:.4f}  {}\n", shown.value(label), name);
  }
  return text;
}

// The failure of a run that left files out, which has to wait until the output is whole.
std::exception_ptr skipped_in(const std::function<void()>& run) {
  try {
    run();
  } catch (const SkippedImages&) {
    return std::current_exception();
  }
  return nullptr;
}

std::exception_ptr print_answers(const PredictFlags& flags, const NetSource& source) {
  const auto format = flags.format == "json" ? as_json : flags.format == "csv" ? as_csv : as_text;
  const bool shares_terminal = isatty(STDOUT_FILENO) != 0;
  data::declare_output(flags.out);
  const std::vector<Image> images = images_in(flags.paths);
  std::optional<MaskFiles> masks;
  bool first = true;
  const auto take = [&](const Prediction& found) {
    require(flags.out.empty() || found.task == Source::MASKS,
            "-out is for masks and for -embed; to keep these results, redirect them to a file");
    if (first && found.task == Source::MASKS)
      masks.emplace(flags.out.empty() ? "predicted_masks" : flags.out, images);
    const Shown shown{found, labels_to_show(found, flags), masks ? masks->write(found) : ""};
    if (shares_terminal) set_status_line("");
    print(format(shown, std::exchange(first, false)));
  };
  std::exception_ptr skipped =
      skipped_in([&] { framework::predict(source, run_options(flags.run), images, take); });
  if (flags.format == "json") print("\n]}\n");
  flush_stdout();
  return skipped;
}

std::exception_ptr write_embeddings(const PredictFlags& flags, const NetSource& source) {
  constexpr std::string_view kExtension = ".npy";
  require(flags.out.ends_with(kExtension), "-out {} should end in .npy", flags.out);
  const std::string list = flags.out.substr(0, flags.out.size() - kExtension.size()) + ".files.txt";
  require_outputs({flags.out, list});
  std::exception_ptr skipped;
  std::string names;
  Dims shape = {0};
  data::write_npy(flags.out, [&](const data::AddRow& add_row) {
    const auto take = [&](const Embedding& found) {
      add_row(found.sizes, found.values);
      names += printable(found.file) + "\n";
      if (shape[0]++ == 0) shape.insert(shape.end(), found.sizes.begin(), found.sizes.end());
    };
    skipped = skipped_in(
        [&] { embed(source, run_options(flags.run), flags.embed, images_in(flags.paths), take); });
  });
  write_output(list, names);
  log_info(fmt::format("Wrote {} values to {}, and each row's file to {}", to_string(shape),
                       flags.out, list));
  return skipped;
}

}  // namespace

void predict(const PredictFlags& flags) {
  NetSource source = net_source(flags.model, flags.weights, proto::TEST, flags.run);
  source.mirror = flags.mirror;
  const auto write = flags.embed.empty() ? print_answers : write_embeddings;
  if (const std::exception_ptr skipped = write(flags, source)) std::rethrow_exception(skipped);
}

}  // namespace cortado::app
