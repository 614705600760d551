#include "framework/fit/recipe.hpp"

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "data/unicode.hpp"
#include "framework/log.hpp"
#include "framework/net/classes.hpp"
#include "framework/onnx/import.hpp"
#include "framework/spelling.hpp"

namespace cortado::framework {
namespace {

using data::Task;

constexpr const char* kSkipDamaged = "skip_damaged";

// Returns `given` in the spelling of the choice that it names, whatever its case.
std::string one_of(const char* flag, const std::string& given,
                   const std::vector<std::string>& choices) {
  for (const std::string& choice : choices) {
    if (data::to_lower_ascii(choice) == data::to_lower_ascii(given)) return choice;
  }
  require(given.empty(), "-{} {}: the choices are {}", flag, given, join(choices));
  return given;
}

template <class Number>
void require_from(const char* flag, const std::optional<Number>& given, double least, double most) {
  require(!given || (*given >= least && *given <= most), "-{} is {}, but must be from {} to {}",
          flag, given.value_or(0), least, most);
}

FitSettings checked(FitSettings s) {
  require(!s.data.empty(), "name the data: a folder, or a list of images such as labels.csv");
  s.model = weights_meant_by(s.model);
  s.weights = weights_meant_by(s.weights);
  // A file that holds both a net and its weights may stand for either.
  if (s.model.empty() && onnx::has_onnx_name(s.weights)) s.model = s.weights;
  const std::string ending = std::filesystem::path(s.model).extension();
  if (s.weights.empty() && (ending == ".caffemodel" || ending == ".safetensors" || ending == ".h5"))
    s.weights = std::exchange(s.model, "");
  s.task = one_of("task", s.task, {"classes", "tags", "numbers", "masks"});
  s.augment = one_of("augment", s.augment, {"none", "light", "strong"});
  s.optimizer = one_of("optimizer", s.optimizer, {"AdamW", "SGD", "LAMB", "Muon"});
  s.schedule = one_of("schedule", s.schedule, {"cosine", "linear", "constant"});
  s.run.precision = one_of("precision", s.run.precision, {"auto", "fp32", "tf32", "bf16", "fp16"});
  require_from("validation_share", s.validation_share, 0.001, 0.9);
  require_from("size", s.size, 8, 8192);
  require_from("rate", s.rate, 1e-9, 10);
  require_from("epochs", s.epochs, 1, 1e6);
  require_from("test_epochs", s.test_epochs, 1, 1e6);
  require_from("best_margin", s.best_margin, 0, 0.9);
  require_from("patience", s.patience, 0, 1e6);
  require_from("seed", std::optional(s.seed), 0, INT32_MAX);
  return s;
}

// Flipping teaches a net that left and right do not matter, which they do for these.
bool names_have_a_side(const std::vector<std::string>& names) {
  const auto has_side = [](const std::string& name) {
    return data::to_lower_ascii(name).find("left") != std::string::npos;
  };
  const auto is_symbol = [](const std::string& name) { return name.size() == 1; };
  constexpr size_t kDigits = 10;
  return std::ranges::any_of(names, has_side) ||
         (names.size() >= kDigits && std::ranges::all_of(names, is_symbol));
}

// One spelling, whatever was typed. Links stay, since a list's files are looked for beside it.
std::string plain_path(const std::string& typed) {
  const std::filesystem::path path = std::filesystem::absolute(typed).lexically_normal();
  return path.has_filename() ? path : path.parent_path();
}

class Chooser {
 public:
  Chooser(const FitSettings& settings, bool on_gpu) : given_(checked(settings)), on_gpu_(on_gpu) {
    overrides_.declared.insert(kSkipDamaged);
    look_at_data();
    choose_model();
    choose_images();
    choose_training();
    choose_tests();
  }

  Recipe r;

 private:
  template <class Value>
  Value choose(const char* flag, const std::optional<Value>& given, Value otherwise,
               const std::string& reason) {
    const Value value = given.value_or(otherwise);
    r.choices.push_back({flag, fmt::format("{}", value), given ? "" : reason});
    return value;
  }
  std::string choose(const char* flag, const std::string& given, const std::string& otherwise,
                     const std::string& reason) {
    return choose<std::string>(flag, given.empty() ? std::nullopt : std::optional(given), otherwise,
                               reason);
  }

  Task task() const { return r.set.task; }
  bool pretrained() const { return !r.body.weights.empty(); }

  void require_sound_data() {
    data::Survey& set = r.set;
    const bool any_readable = set.height > 0;
    if (r.skip_damaged && any_readable) {
      std::erase_if(set.faults,
                    [&](const std::string& fault) { return set.damaged.contains(fault); });
    }
    try {
      data::require_no_faults(set.faults);
    } catch (const Error& error) {
      if (r.skip_damaged || set.damaged.empty()) throw;
      fail("{}. To leave damaged images out, add -set skip_damaged=true", error.what());
    }
  }

  void look_at_data() {
    if (const auto skip = overrides_.values.find(kSkipDamaged); skip != overrides_.values.end())
      r.skip_damaged = one_of("set skip_damaged", skip->second, {"true", "false"}) == "true";
    for (const Task each : {Task::classes, Task::tags, Task::numbers, Task::masks}) {
      if (given_.task == task_name(each)) r.labelling.task = each;
    }
    r.labelling.columns = given_.columns;
    log_info("Reading every image of " + given_.data);
    r.set = data::survey(plain_path(given_.data), r.labelling);
    require_sound_data();
    choose("task", given_.task, task_name(task()), "the data shows it");

    const int64_t all = r.set.training.images;
    constexpr int64_t kMany = 5000;
    r.validation_share = r.set.validation
                             ? choose("validation_share", given_.validation_share, 0.0,
                                      "the data has a validation set")
                             : choose("validation_share", given_.validation_share,
                                      all > kMany ? 0.1 : 0.2, "the data has no validation set");
    const auto held_out =
        static_cast<int64_t>(std::lround(r.validation_share * static_cast<double>(all)));
    images_ = std::max<int64_t>(all - held_out, 1);
    test_images_ = r.validation_share > 0 ? held_out : r.set.validation->images;
    if (r.validation_share > 0) r.set.validation.reset();

    std::vector<std::string> rare;
    for (size_t i = 0; i < r.set.training.counts.size(); ++i) {
      const double tested = r.set.validation ? r.set.validation->counts[i]
                                             : r.validation_share * r.set.training.counts[i];
      if (tested < 1 && r.set.training.counts[i] > 0) rare.push_back(r.set.names[i]);
    }
    if (!rare.empty())
      log_warning(fmt::format(
          "The results will say little or nothing of {}: too few images are there to test on",
          join(rare, 10)));
  }

  void choose_model() {
    const bool carried = !given_.weights.empty() && given_.weights != "none";
    const char* usual = task() == Task::masks ? "unet_resnet18" : "resnet18";
    std::string model = given_.model;
    if (carried && model.empty()) {
      choose("model", "", "-", "the weights carry their net");
    } else {
      model = choose("model", given_.model, usual,
                     "quick on any device; `cortado models` lists others");
    }
    r.body = read_body(model, given_.weights, std::ssize(r.set.names), overrides_);
    choose("weights", given_.weights, pretrained() ? join(r.body.weights) : "none",
           pretrained() ? "the model's own, with a new last layer" : "the model has none");
  }

  // Takes the first size that the model accepts.
  void choose_size() {
    constexpr int64_t kUsual = 224, kStep = 32;
    // Pretrained filters expect objects of some size, so small images are enlarged.
    constexpr int64_t kLeastPretrained = 128;
    const int64_t own = r.body.own_size > 0 ? r.body.own_size : kUsual;
    const int64_t side = std::min(r.set.height, r.set.width);
    const int64_t least = !pretrained() ? 1 : task() == Task::masks ? 2 * kStep : kLeastPretrained;
    const bool rounds = pretrained() || r.body.own_size > 0;
    const int64_t enough = std::max(rounds ? (side + kStep - 1) / kStep * kStep : side, least);
    std::vector<std::pair<Dims, const char*>> sizes;
    const auto consider = [&](int64_t size, const char* reason) {
      // Numbers may be places, so the image is seen whole: in its own shape if the model allows it.
      const double aspect =
          std::sqrt(static_cast<double>(r.set.width) / static_cast<double>(r.set.height));
      const Dims whole = {std::lround(size / aspect), std::lround(size * aspect)};
      if (task() == Task::numbers) sizes.emplace_back(whole, reason);
      sizes.emplace_back(Dims{size, size}, reason);
    };
    if (given_.size) {
      consider(*given_.size, "");
    } else {
      if (enough < own) consider(enough, "the images are small");
      consider(own, r.body.own_size > 0 ? "the model's own" : "the usual one");
    }
    for (size_t i = 0; r.height == 0; ++i) {
      const auto& [size, reason] = sizes[i];
      try {
        r.body.fit_to(size[0], size[1]);
      } catch (const Error& error) {
        if (i + 1 < sizes.size()) continue;
        if (!given_.size || r.body.own_size == 0) throw;
        fail("-size {}: {} was made for {}. {}", *given_.size, r.body.name, own, error.what());
      }
      r.height = size[0];
      r.width = size[1];
      choose<int>("size", given_.size, static_cast<int>(std::lround(std::sqrt(size[0] * size[1]))),
                  reason);
    }
  }

  void choose_images() {
    choose_size();
    r.body.files.clear();
    require(r.body.gives_maps == (task() == Task::masks),
            "{} gives {}, but the data has {}; leave -model and -weights out, or name others",
            r.body.name, r.body.gives_maps ? "a map for each image" : "one answer for each image",
            task_name(task()));
    const bool numbers = task() == Task::numbers;
    r.augment = choose("augment", given_.augment, numbers ? "none" : "light",
                       numbers ? "a number may be a place, a size or a colour" : "random crops");
    const bool sided = names_have_a_side(r.set.names);
    r.mirror =
        choose("mirror", given_.mirror, !numbers && !sided && r.augment != "none",
               sided ? "by their names, the labels tell left from right" : "it goes with -augment");
    require(!given_.balance || !numbers, "-balance needs classes, tags or masks, not numbers");
    r.balance = given_.balance;
  }

  void choose_training() {
    constexpr int64_t kFew = 1000, kMany = 20000;
    const int64_t batch = task() == Task::masks ? 8
                          : images_ < kFew      ? 16
                          : images_ < kMany     ? 32
                                                : 128;
    r.batch = choose("batch", given_.run.batch > 0 ? std::optional(given_.run.batch) : std::nullopt,
                     std::min(batch, std::max<int64_t>(images_, 2)),
                     fmt::format("for {} training images", images_));
    const bool exact = task() == Task::numbers;
    r.precision =
        choose("precision", given_.run.precision,
               !exact    ? "auto"
               : on_gpu_ ? "tf32"
                         : "fp32",
               exact ? "16 bits would round the numbers" : "the fastest that the device has");

    r.optimizer = choose("optimizer", given_.optimizer, "AdamW", "it needs the least tuning");
    // AdamW moves each weight by about the rate, and published weights differ tenfold in size.
    // Batch norm undoes much of a step, so nets without it want smaller ones.
    const bool normed = r.body.has_batch_norm(), sized = r.body.weight_size > 0;
    const double fresh_rate = sized ? 4e-3 : normed ? 2e-3 : 1e-3;
    const double share = normed ? 0.01 : 0.002;
    const double adam_rate = sized ? std::min(share * r.body.weight_size, fresh_rate) : fresh_rate;
    // LAMB's rate is that share itself. SGD has no such rule.
    const double rate = r.optimizer == "LAMB"  ? share
                        : r.optimizer == "SGD" ? (normed ? 0.02 : 0.002)
                                               : adam_rate;
    r.rate = choose("rate", given_.rate, std::stod(fmt::format("{:.2g}", rate)),
                    sized ? fmt::format("for weights of about {:.2g}, with{} batch norm",
                                        r.body.weight_size, normed ? "" : "out")
                          : "from scratch");
    r.fresh_rate_mult = r.optimizer == "LAMB" || r.optimizer == "SGD"
                            ? 5
                            : std::max(std::round(fresh_rate / r.rate), 1.0);
    r.schedule = choose("schedule", given_.schedule, "cosine", "after a warm-up");

    // So many pixels in all, within bounds: a small set is soon learnt by heart.
    constexpr int64_t kPixelsSeen = 2500 * 224 * 224, kFewestEpochs = 6, kMostEpochs = 30;
    const int64_t longer = !pretrained() ? 4 : task() == Task::classes ? 1 : 2;
    const int64_t epochs = longer * std::clamp(kPixelsSeen / (images_ * r.height * r.width) + 1,
                                               kFewestEpochs, kMostEpochs);
    r.epochs = choose("epochs", given_.epochs, static_cast<int>(epochs),
                      fmt::format("for {} training images", images_));
    r.seed = given_.seed;
  }

  void choose_tests() {
    // A snapshot comes with each, and takes a GPU longer than a few thousand images do.
    constexpr int64_t kFewestTests = 6, kMostImagesBetween = 5000, kFew = 1000;
    const int64_t between =
        std::max<int64_t>(std::min(r.epochs / kFewestTests, kMostImagesBetween / images_), 1);
    r.test_epochs = choose("test_epochs", given_.test_epochs, static_cast<int>(between),
                           "between tests, and between snapshots");
    r.patience = choose("patience", given_.patience, std::max(r.epochs * 2 / 3, 4),
                        "epochs with no gain, after which it stops");

    const bool coarse = task() == Task::classes && test_images_ < kFew;
    const bool columns = task() == Task::numbers && r.set.names.size() > 1;
    const char* measure = coarse || columns         ? "loss"
                          : task() == Task::classes ? "accuracy"
                          : task() == Task::tags    ? "mean_average_precision"
                          : task() == Task::masks   ? "mean_iou"
                                                    : "mean_absolute_error";
    r.best_by = choose("best_by", given_.best_by, measure,
                       coarse    ? fmt::format("accuracy on {} images is mostly luck", test_images_)
                       : columns ? "it weighs the columns alike"
                                 : "the task's usual measure");
    // A mean loss is uncertain by about this share. Within it the later weights, which have had
    // more steps and a lower rate, are the better bet.
    const double luck = 1 / std::sqrt(std::max<double>(static_cast<double>(test_images_), 16));
    const bool lucky = coarse && r.best_by == "loss";
    r.best_margin =
        choose("best_margin", given_.best_margin, lucky ? std::round(100 * luck) / 100 : 0.0,
               lucky ? "later weights win within this share" : "the best wins");
  }

  const FitSettings given_;
  Overrides overrides_ = overrides_of(given_.run);
  bool on_gpu_;
  int64_t images_ = 0, test_images_ = 0;
};

}  // namespace

std::string Recipe::found() const {
  constexpr const char* kWhat[] = {"in {} classes", "with tags", "with numbers",
                                   "with masks of {} classes"};
  return fmt::format(
      "{} images{} {}: {}", set.training.images,
      set.validation ? fmt::format(", and {} for validation,", set.validation->images) : "",
      fmt::format(fmt::runtime(kWhat[static_cast<int>(set.task)]), set.names.size()),
      join(set.names, 10));
}

Recipe choose_recipe(const FitSettings& settings, bool on_gpu) {
  return Chooser(settings, on_gpu).r;
}

}  // namespace cortado::framework
