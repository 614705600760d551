#include "framework/net/recording/augmentation.hpp"

#include <algorithm>

#include "framework/config/net_text.hpp"
#include "framework/net/recording/recorder.hpp"

namespace cortado::framework {
namespace {

using data::Task;

void check_strengths(const proto::TransformationParameter& t) {
  const std::tuple<const char*, double, double> fields[] = {
      {"brightness", t.brightness(), 1},
      {"contrast", t.contrast(), 1},
      {"saturation", t.saturation(), 1},
      {"mixup", t.mixup(), 2},
      {"cutmix", t.cutmix(), 2},
      {"rotate", t.rotate(), 180},
      {"translate", t.translate(), 1},
      {"zoom", t.zoom(), 0.875},
      {"shear", t.shear(), 80},
      {"erase", t.erase(), 1},
      {"rand_augment", t.rand_augment(), 16},
      {"rand_magnitude", t.rand_magnitude(), data::kLargestMagnitude}};
  for (const auto& [name, value, most] : fields)
    require(value >= 0 && value <= most, "{} is {:g}; it must be from 0 to {:g}", name, value,
            most);
  require(!t.has_rand_magnitude() || t.has_rand_augment(),
          "rand_magnitude is for rand_augment; add rand_augment: 2, or remove it");
}

bool adds_to_the_loss(const proto::LayerParameter& layer) {
  if (layer.loss_weight().empty()) return find_layer_type(layer.type()).traits.loss;
  return std::ranges::any_of(layer.loss_weight(), [](float weight) { return weight != 0; });
}

// A loss that the labels reach must be reached by the third top too.
void require_mixes_scored(const DataLayer& f, const char* name) {
  constexpr int kLabels = 1, kMixes = 2;
  std::map<std::string, int> sources;  // by blob: those two bits
  for (const proto::LayerParameter& layer : f.net().layer()) {
    int all = 0;
    for (const std::string& bottom : layer.bottom()) all |= sources[bottom];
    require(all != kLabels || !adds_to_the_loss(layer),
            "{0} puts two classes into an image, but {1} would learn only the first; {2} bottom: "
            "\"{3}\" after the labels, or remove {0}",
            name, place_of(layer),
            layer.type() == "SoftmaxWithLoss" ? "give it" : "use SoftmaxWithLoss with",
            f.config().top(2));
    for (const std::string& top : layer.top()) sources[top] = all;
    if (&layer != &f.config()) continue;
    sources[layer.top(1)] = kLabels;
    sources[layer.top(2)] = kMixes;
  }
}

void check_mixing(DataLayer& f, Task task, const data::Sampling& sampling) {
  const proto::TransformationParameter& t = f.config().transform_param();
  const char* name = t.cutmix() > 0 ? "cutmix" : "mixup";
  require(task != Task::numbers, "{} does not suit numbers, which do not blend as images do", name);
  require(task != Task::masks || t.mixup() == 0, "mixup cannot blend masks; use cutmix");
  require(task != Task::classes || f.tops() == 3,
          "{} needs a third top, which goes to SoftmaxWithLoss as its third bottom", name);
  if (task == Task::classes) require_mixes_scored(f, name);
  if (!sampling.shuffle && !sampling.balance && !f.state().stands_in && !f.options().images) {
    f.warn(fmt::format(
        "{} needs shuffled data, or each image is always mixed with the same neighbour, often of "
        "its own class; set shuffle: true",
        name));
  }
}

data::Editing editing_of(const proto::TransformationParameter& t) {
  return {.vertical_flip = t.vertical_flip(),
          .rotate = t.rotate(),
          .translate = t.translate(),
          .zoom = t.zoom(),
          .shear = t.shear(),
          .brightness = t.brightness(),
          .contrast = t.contrast(),
          .saturation = t.saturation(),
          .trivial_augment = t.trivial_augment(),
          .rand_augment = static_cast<int>(t.rand_augment()),
          .rand_magnitude = static_cast<int>(t.rand_magnitude()),
          .cutout = t.cutout(),
          .erase = t.erase(),
          .mixup = t.mixup(),
          .cutmix = t.cutmix()};
}

}  // namespace

void choose_augmentation(DataLayer& f, Task task, data::Sampling& sampling) {
  const proto::TransformationParameter& t = f.config().transform_param();
  check_strengths(t);
  require(f.tops() < 3 || task == Task::classes,
          "only classes have a third top; mixup and cutmix put tags and masks into the second");
  const bool trains = f.training() && !f.options().images;
  data::Editing editing = f.training() ? editing_of(t) : data::Editing();
  editing.reflect = t.border() == proto::TransformationParameter::REFLECT;
  sampling.mix_field = f.tops() == 3 || editing.mixes();
  sampling.alternate_mirror = trains && t.alternate_mirror();
  sampling.balance = trains && f.config().source_param().balance();
  require(!sampling.balance || task != Task::numbers, "balance needs classes, tags or masks");
  if (editing.mixes()) check_mixing(f, task, sampling);

  // The threads do colour jitter, cutout and mixup of classes, unless the device has edits anyway,
  // or may be the one that scales the images.
  const proto::TrainedImages& images = f.state().images;
  const bool scaled =
      (t.resize() > 0 || t.min_area() > 0) && (images.size().empty() || images.size(0) <= 3);
  const bool follows_scaling =
      scaled && (editing.brightness > 0 || editing.contrast > 0 || editing.saturation > 0 ||
                 editing.cutout > 0 || editing.mixup > 0);
  const bool on_device = follows_scaling || (editing.reflect && t.pad() > 0) ||
                         editing.vertical_flip || editing.warps() || editing.trivial_augment ||
                         editing.rand_augment > 0 || editing.erase > 0 || editing.cutmix > 0 ||
                         (editing.mixup > 0 && task != Task::classes);
  if (on_device) {
    require(!t.has_mean_file(),
            "a mean_file cannot follow the image through this augmentation; use mean_value");
    sampling.editing = editing;
    return;
  }
  sampling.mixup = editing.mixup;
  sampling.augmentation = {.brightness = editing.brightness,
                           .contrast = editing.contrast,
                           .saturation = editing.saturation,
                           .rgb = sampling.augmentation.rgb,
                           .cutout = editing.cutout,
                           .filler = {t.mean_value().begin(), t.mean_value().end()}};
}

}  // namespace cortado::framework
