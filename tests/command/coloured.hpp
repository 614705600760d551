// A classifier of plain colours, for tests of what surrounds training.
#pragma once

#include <filesystem>
#include <map>

#include "command/hazards.hpp"

namespace cortado::test {

inline const std::string kRed("\xc0\0\0", 3), kGreen("\0\xc0\0", 3), kBlue("\0\0\xc0", 3);

class ColouredTest : public HazardTest {
 protected:
  ColouredTest() {
    put_file("net", R"(variables { train: "train" val: "train" classes: 3 crop: 0 skip: false }
      layer { name: "data" type: "Data" top: "x" top: "label" include { phase: TRAIN }
              transform_param { scale: 0.004 crop_size: $crop } data_param { source: $train batch_size: 4 } }
      layer { name: "data" type: "Data" top: "x" top: "label" include { phase: TEST }
              transform_param { scale: 0.004 crop_size: $crop skip_damaged: $skip }
              data_param { source: $val batch_size: 4 } }
      layer { name: "body" type: "Bias" bottom: "x" top: "h" }
      layer { name: "fc" type: "InnerProduct" bottom: "h" top: "y"
              inner_product_param { num_output: $classes weight_filler { type: "xavier" } } }
      layer { name: "loss" type: "SoftmaxWithLoss" bottom: "y" bottom: "label" top: "loss" }
      layer { name: "accuracy" type: "Accuracy" bottom: "y" bottom: "label" top: "accuracy" include { phase: TEST } })");
    put_file("solver",
             "net: 'net' max_iter: 60 base_lr: 0.01 lr_policy: 'fixed' momentum: 0.9 "
             "random_seed: 1 snapshot_prefix: 'run'");
    put_classes("train", {{"cat", kRed}, {"dog", kGreen}, {"fox", kBlue}});
  }

  // A square of one colour, but for its middle quarter.
  static void put_square(const std::filesystem::path& path, const std::string& colour, int side = 8,
                         const std::string& middle = "") {
    std::string bytes = fmt::format("P6 {0} {0} 255\n", side);
    const auto inner = [&](int at) { return at >= side * 3 / 8 && at < side * 5 / 8; };
    for (int i = 0; i < side * side; ++i)
      bytes += !middle.empty() && inner(i / side) && inner(i % side) ? middle : colour;
    if (path.has_parent_path()) std::filesystem::create_directories(path.parent_path());
    put_file(path, bytes);
  }
  static void put_classes(const std::string& folder,
                          const std::map<std::string, std::string>& colours, int count = 4) {
    for (const auto& [name, colour] : colours) {
      for (int i = 0; i < count; ++i)
        put_square(fmt::format("{}/{}/{}.ppm", folder, name, i), colour);
    }
  }

  bool logged(const std::string& words) const { return log.find(words) != std::string::npos; }
  double accuracy(const std::string& arguments) {
    succeed("test -cpu " + arguments);
    return number_after("] accuracy = ");
  }
  // The first line of an image's classes: its probability and name.
  std::string prediction(const std::string& arguments) {
    succeed("predict -cpu -top 1 " + arguments + " 2>/dev/null");
    return log.substr(log.find('\n') + 1);
  }

  const std::string train = "train -cpu -solver solver ";
  const std::string weights = "run_iter_60.caffemodel";
  const std::string alone = " -weights " + weights + " ";
};

}  // namespace cortado::test
