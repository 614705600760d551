// cortado predict: prints the likeliest classes of images.
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "apps/cortado/commands.hpp"
#include "apps/cortado/output.hpp"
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

}  // namespace

void predict(const PredictFlags& flags) {
  const auto format = flags.format == "json" ? as_json : flags.format == "csv" ? as_csv : as_text;
  const bool shares_terminal = isatty(STDOUT_FILENO) != 0;
  bool first = true;
  framework::predict(net_source(flags.model, flags.weights, proto::TEST, flags.run),
                     run_options(flags.run), images_in(flags.paths), [&](const Prediction& found) {
                       if (shares_terminal) set_status_line("");
                       print(format(found, flags.top, std::exchange(first, false)));
                     });
  if (flags.format == "json") print("\n]}\n");
}

}  // namespace cortado::app
