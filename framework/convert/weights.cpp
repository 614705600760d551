#include "framework/convert/weights.hpp"

#include "data/outputs.hpp"
#include "framework/infer/read_source.hpp"
#include "framework/log.hpp"
#include "framework/spelling.hpp"

namespace cortado::framework {

void rewrite_weights(const NetSource& input, const std::string& output) {
  require(!input.weights.empty(), "name the weights to read");
  require(output.ends_with(".safetensors") || output.ends_with(".caffemodel") ||
              output.ends_with(".h5"),
          "{} should end in .safetensors, .caffemodel or .h5", output);
  data::declare_output(output);
  const ReadSource source(input);

  // Only the shapes matter, so the data need not be there.
  const auto net =
      make_net(source.config, recording_options(),
               {source.model.has_version() ? MissingData::defer : MissingData::stand_in});
  const LoadReport report = source.load_into(*net, /*whole=*/true);
  if (!report.skipped.empty()) {
    log_warning(fmt::format("{} will lack the layers {}, which are not in the net's TEST phase",
                            output, join(report.skipped, 8)));
  }
  save_weights(*net, output);
  log_info("Wrote " + output);
}

}  // namespace cortado::framework
