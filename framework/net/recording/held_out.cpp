#include "framework/net/recording/held_out.hpp"

#include <algorithm>
#include <filesystem>

#include "data/files.hpp"
#include "data/sets/split.hpp"
#include "framework/log_output.hpp"
#include "framework/net/recording/image_source.hpp"

namespace cortado::framework {

void plan_held_out_share(SolverConfig& config) {
  const float share = config.settings.validation_share();
  require(share >= 0 && share < 1, "validation_share is {:g}; it must be from 0 to below 1", share);
  if (share == 0) return;
  auto& layers = *config.train_net.mutable_layer();
  const auto reads_data = [](const proto::LayerParameter& layer) {
    return layer.type().ends_with("Data") && layer.type() != "DummyData";
  };
  const auto layer = std::ranges::find_if(layers, reads_images);
  require(layer != layers.end() && std::ranges::count_if(layers, reads_data) == 1 &&
              layer->image_data_param().file().empty(),
          "validation_share needs a net that reads one source, with a Data or ImageData layer");

  // The test that reads the training source takes the share; or else one whose own is not there.
  const std::string source = source_of(*layer);
  std::optional<std::string> replaced;
  for (const proto::NetParameter& net : config.test_nets) {
    for (const proto::LayerParameter& test : net.layer()) {
      const std::string own = source_of(test);
      std::error_code ignored;
      const bool missing = !data::path_exists(own) && !data::path_exists(own + ".gz");
      const bool same = own == source || std::filesystem::equivalent(own, source, ignored);
      if (reads_images(test) && (same || (missing && !replaced))) replaced = own;
    }
  }
  require(replaced.has_value(),
          "no test net would read the validation_share, since each has data of its own; remove "
          "the share, or give the TEST layer the source {}",
          source);
  auto& note = *layer->mutable_transform_param()->mutable_trained()->mutable_held_out();
  note.set_share(share);
  note.set_seed(config.settings.validation_seed());
  note.set_source(source);
  note.set_label_source(layer->data_param().label_source());
  note.set_root_folder(layer->image_data_param().root_folder());
  *note.mutable_labels() = layer->source_param();
  note.set_test_source(*replaced);
}

void require_same_share(const proto::SolverParameter& settings, const proto::Model& model) {
  for (const proto::LayerParameter& layer : model.image_layer()) {
    const proto::TrainedImages::HeldOut& before = layer.transform_param().trained().held_out();
    require(before.share() == settings.validation_share() &&
                (before.share() == 0 || before.seed() == settings.validation_seed()),
            "its run had validation_share {:g} and validation_seed {}; give those again, or images "
            "would move between training and the test",
            before.share(), before.seed());
  }
}

void warn_of_other_share(const NetCore& net, const proto::Model& model) {
  for (const proto::LayerParameter& layer : model.image_layer()) {
    const proto::TrainedImages::HeldOut& before = layer.transform_param().trained().held_out();
    for (const LayerState& state : net.layers) {
      const proto::TrainedImages::HeldOut& now = state.images.held_out();
      if (!before.has_fingerprint() || !now.has_fingerprint() ||
          now.fingerprint() == before.fingerprint())
        continue;
      log_warning(fmt::format(
          "Files in {} were renamed, changed, added or removed since the run began, so other "
          "images are held out now. Some may have been trained on, and would flatter the tests",
          now.source()));
    }
  }
}

bool reads_a_share(const proto::LayerParameter& layer, bool training) {
  const proto::TrainedImages::HeldOut& note = layer.transform_param().trained().held_out();
  return note.share() > 0 && source_of(layer) == (training ? note.source() : note.test_source());
}

proto::LayerParameter with_training_source(proto::LayerParameter layer) {
  const proto::TrainedImages::HeldOut note = layer.transform_param().trained().held_out();
  layer.mutable_data_param()->set_source(note.source());
  layer.mutable_data_param()->set_label_source(note.label_source());
  layer.mutable_image_data_param()->set_source(note.source());
  layer.mutable_image_data_param()->set_root_folder(note.root_folder());
  *layer.mutable_source_param() = note.labels();
  return layer;
}

void move_shared_source(proto::LayerParameter& layer, const std::string& source) {
  auto& note = *layer.mutable_transform_param()->mutable_trained()->mutable_held_out();
  note.set_source(source);
  note.set_test_source(source);
  layer.mutable_data_param()->set_source(source);
  layer.mutable_image_data_param()->set_source(source);
}

bool is_shared_source(proto::LayerParameter layer, const std::string& source) {
  if (!layer.transform_param().trained().held_out().has_fingerprint()) return false;
  move_shared_source(layer, source);
  layer.mutable_transform_param()->clear_skip_damaged();  // which would read every image
  proto::NetParameter alone;
  alone.mutable_state()->set_phase(proto::TEST);
  *alone.add_layer() = std::move(layer);
  const QuietLog quiet;
  try {
    const NetCore trial(alone, std::make_shared<RunContext>(recording_options()));
    return true;
  } catch (const Error&) {
    return false;
  }
}

std::unique_ptr<data::Dataset> share_of(std::unique_ptr<data::Dataset> whole,
                                        proto::TrainedImages::HeldOut& held_out, bool training) {
  data::Split split = data::hold_out(*whole, held_out.share(), held_out.seed());
  const uint64_t fingerprint = data::fingerprint_of(*whole, split.held_out);
  if (training) {
    held_out.set_fingerprint(fingerprint);
  } else {
    require(!held_out.has_fingerprint() || held_out.fingerprint() == fingerprint,
            "files in {} were renamed, changed, added or removed since training, so it no longer "
            "gives the images that were held out. Restore the set as it was, or score new images "
            "with -data and no -part",
            held_out.source());
    log_info(fmt::format("Testing on the {} of the {} images in {} that are held out of training",
                         split.held_out.size(), whole->size(), held_out.source()));
  }
  return data::subset(std::move(whole), std::move(training ? split.training : split.held_out));
}

}  // namespace cortado::framework
