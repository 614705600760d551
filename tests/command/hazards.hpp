// For tests of the ways in which a run goes wrong, through the real command.
#pragma once

#include "command/command.hpp"

namespace cortado::test {

class HazardTest : public CommandTest {
 protected:
  HazardTest() {
    put_file("solver",
             "net: 'net' base_lr: 0.1 momentum: 0.9 lr_policy: 'fixed' max_iter: 1 display: 1 "
             "random_seed: 1 snapshot_prefix: 'run'");
  }

  // A Data layer of these IDX files, with the tops x and label.
  static std::string idx_layer(int batch, const std::string& transform = "",
                               const std::string& sampling = "") {
    return fmt::format(
        R"(layer {{ name: "data" type: "Data" top: "x" top: "label" transform_param {{ {} }}
          data_param {{ backend: IDX source: "images" label_source: "labels" batch_size: {} {} }} }}
        )",
        transform, batch, sampling);
  }

  // The values that the log gives for this output of the training net.
  std::vector<double> outputs(const std::string& name) const {
    return numbers_in(log, std::regex("Train net output #\\d+: " + name + " = (\\S+)"));
  }

  void expect_refusal(const std::string& arguments, std::initializer_list<std::string> words) {
    SCOPED_TRACE(arguments);
    EXPECT_EQ(run(arguments), 1) << log;
    const std::string message = log.substr(std::min(log.find("cortado: "), log.size()));
    for (const std::string& word : words) expect_holds(message, word);
  }
};

}  // namespace cortado::test
