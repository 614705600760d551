#include "apps/cortado/trained_weights.hpp"

#include <vector>

#include "apps/cortado/setup.hpp"
#include "data/files.hpp"
#include "framework/log.hpp"
#include "framework/spelling.hpp"

namespace cortado::app {

using namespace framework;

namespace {

// Why stored shapes may not fit the net, and what to do about it.
std::string shape_remedy(const proto::NetParameter& config) {
  for (const proto::LayerParameter& layer : config.layer()) {
    const bool listed = layer.type() == "ImageData";
    if (listed && layer.image_data_param().new_height() > 0) continue;
    const std::string& source =
        listed ? layer.image_data_param().source() : layer.data_param().source();
    if (source.empty() || data::path_exists(source) || data::path_exists(source + ".gz")) continue;
    return fmt::format(
        "There is no {}, so the size of its images is only a guess. Run this where that path leads "
        "to the data, or change the source of {}; and repeat the -set flags of the training run",
        source, place_of(layer));
  }
  return "Repeat the -set flags of the training run, and give data of the same size";
}

}  // namespace

LoadReport load_trained_weights(Net& net, const std::string& files,
                                const proto::NetParameter& config) {
  LoadReport report = load_weights({&net}, split_commas(files), shape_remedy(config));
  for (int i = 0; i < net.config().layer_size(); ++i) {
    if (net.config().layer(i).blobs_size() > 0) std::erase(report.fresh, net.layers()[i].key);
  }
  require(report.fresh.empty(), "{} lacks the layers {}; repeat the -set flags of the training run",
          files, join(report.fresh, 8));
  log_report(report);
  return report;
}

}  // namespace cortado::app
