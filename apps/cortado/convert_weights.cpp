#include "apps/cortado/convert_weights.hpp"

#include "apps/cortado/classes.hpp"
#include "apps/cortado/setup.hpp"
#include "apps/cortado/trained_weights.hpp"
#include "data/outputs.hpp"
#include "framework/log.hpp"
#include "framework/spelling.hpp"
#include "framework/weights.hpp"

namespace cortado::app {

using namespace framework;

void convert_weights(const ToolFlags& flags) {
  const std::vector<std::string> inputs = split_commas(flags.arguments[1]);
  const std::string& output = flags.arguments[2];
  require(!inputs.empty(), "name the weights to read");
  require(output.ends_with(".safetensors") || output.ends_with(".caffemodel") ||
              output.ends_with(".h5"),
          "{} should end in .safetensors, .caffemodel or .h5", output);
  data::declare_output(output);
  proto::NetParameter config = read_model(flags.arguments[0], proto::TEST, flags.run);
  adopt_class_names(config, inputs);

  // Only the shapes matter, so the data need not be there.
  Net net(config, std::make_shared<Runtime>(RunOptions{.stand_ins = true}));
  const LoadReport report = load_trained_weights(net, flags.arguments[1], config);
  if (!report.skipped.empty()) {
    log_warning(fmt::format("{} will lack the layers {}, which are not in the net's TEST phase",
                            output, join(report.skipped, 8)));
  }
  save_weights(net, output, output.ends_with(".h5") ? WeightFormat::hdf5 : WeightFormat::binary);
  log_info("Wrote " + output);
}

}  // namespace cortado::app
