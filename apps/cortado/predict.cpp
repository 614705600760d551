// cortado predict: prints the classes, tags or numbers of images, or writes their masks or
// embeddings.
#include <unistd.h>

#include "apps/cortado/commands.hpp"
#include "apps/cortado/output.hpp"
#include "data/outputs.hpp"
#include "framework/infer/answers.hpp"
#include "framework/infer/mask_files.hpp"
#include "framework/log_output.hpp"
#include "framework/quoting.hpp"

namespace cortado::app {

using namespace framework;

namespace {

std::string answer_text(const Answer& answer, bool /*first*/) {
  std::string text =
      printable(answer.found.file + (answer.mask_file.empty() ? "" : " -> " + answer.mask_file)) +
      "\n";
  for (const int64_t label : answer.labels) {
    const std::string name = printable(answer.found.class_names[label]);
    text += answer.found.task == proto::SourceParameter::NUMBERS
                ? fmt::format("  {:g}  {}\n", answer.value(label), name)
                : fmt::format("  {:.4f}  {}\n", answer.value(label), name);
  }
  return text;
}

void print_answers(const PredictFlags& flags, const NetSource& source) {
  const auto format = flags.format == "json"  ? answer_json
                      : flags.format == "csv" ? answer_csv
                                              : answer_text;
  const bool shares_terminal = isatty(STDOUT_FILENO) != 0;
  data::declare_output(flags.out);
  const std::vector<Image> images = images_in(flags.paths);
  std::optional<MaskFiles> masks;
  bool first = true;
  const auto take = [&](const Prediction& found) {
    const bool is_mask = found.task == proto::SourceParameter::MASKS;
    require(flags.out.empty() || is_mask,
            "-out is for masks and for -embed; to keep these results, redirect them to a file");
    if (first && is_mask) masks.emplace(flags.out.empty() ? "predicted_masks" : flags.out, images);
    const Answer answer{found, labels_to_show(found, flags.top, flags.threshold),
                        masks ? masks->write(found) : ""};
    if (shares_terminal) set_status_line("");
    print(format(answer, std::exchange(first, false)));
  };
  const std::exception_ptr skipped =
      skipped_in([&] { framework::predict(source, run_options(flags.run), images, take); });
  if (flags.format == "json") print(kEndOfAnswersJson);
  flush_stdout();
  if (skipped) std::rethrow_exception(skipped);
}

}  // namespace

void predict(const PredictFlags& flags) {
  NetSource source = net_source(flags.model, flags.weights, proto::TEST, flags.run);
  source.mirror = flags.mirror;
  if (flags.embed.empty()) return print_answers(flags, source);
  write_embeddings(source, run_options(flags.run), flags.embed, flags.paths, flags.out);
}

}  // namespace cortado::app
