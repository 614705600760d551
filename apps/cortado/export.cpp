// cortado export: writes a trained net as an ONNX model.
#include "framework/onnx/export.hpp"

#include "apps/cortado/commands.hpp"
#include "data/outputs.hpp"
#include "framework/infer/read_source.hpp"
#include "framework/log.hpp"
#include "framework/onnx/import.hpp"

namespace cortado::app {

using namespace framework;

void export_model(const ExportFlags& flags) {
  require(!flags.weights.empty() || brings_weights(flags.model),
          "name the trained weights with -weights");
  require(onnx::has_onnx_name(flags.out), "{} should end in .onnx", flags.out);
  data::declare_output(flags.out);
  const auto net =
      open_net(net_source(flags.model, flags.weights, proto::TEST, flags.run), recording_options());
  onnx::write_model(*net, flags.out);
  log_info("Wrote " + flags.out);
}

}  // namespace cortado::app
