// cortado predict: prints the likeliest classes of images, or writes their embeddings.
#include <unistd.h>

#include <exception>
#include <nlohmann/json.hpp>

#include "apps/cortado/commands.hpp"
#include "apps/cortado/output.hpp"
#include "data/formats/npy.hpp"
#include "framework/log_output.hpp"
#include "framework/quoting.hpp"

namespace cortado::app {

using namespace framework;

namespace {

std::string as_json(const Prediction& found, int top, bool first) {
  nlohmann::ordered_json entry = {{"file", found.file}};
  for (const int64_t label : found.top(top)) {
    entry["classes"].push_back({{"name", found.class_names[label]},
                                {"label", label},
                                {"probability", found.probabilities[label]}});
  }
  return (first ? "{\"version\":1,\"predictions\":[\n" : ",\n") +
         entry.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string as_csv(const Prediction& found, int top, bool first) {
  std::string text = first ? "file,rank,name,label,probability\n" : "";
  int rank = 0;
  for (const int64_t label : found.top(top)) {
    text += fmt::format("{},{},{},{},{}\n", csv_field(found.file), ++rank,
                        csv_field(found.class_names[label]), label, found.probabilities[label]);
  }
  return text;
}

std::string as_text(const Prediction& found, int top, bool /*first*/) {
  std::string text = printable(found.file) + "\n";
  for (const int64_t label : found.top(top))
    text += fmt::format("  {:.4f}  {}\n", found.probabilities[label],
                        printable(found.class_names[label]));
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

std::exception_ptr print_classes(const PredictFlags& flags, const NetSource& source) {
  const auto format = flags.format == "json" ? as_json : flags.format == "csv" ? as_csv : as_text;
  const bool shares_terminal = isatty(STDOUT_FILENO) != 0;
  bool first = true;
  const auto take = [&](const Prediction& found) {
    if (shares_terminal) set_status_line("");
    print(format(found, flags.top, std::exchange(first, false)));
  };
  std::exception_ptr skipped = skipped_in(
      [&] { framework::predict(source, run_options(flags.run), images_in(flags.paths), take); });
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
  const NetSource source = net_source(flags.model, flags.weights, proto::TEST, flags.run);
  const auto write = flags.embed.empty() ? print_classes : write_embeddings;
  if (const std::exception_ptr skipped = write(flags, source)) std::rethrow_exception(skipped);
}

}  // namespace cortado::app
