// Nets and solvers from text, for the framework's tests.
#pragma once

#include "framework/log.hpp"
#include "framework/solver.hpp"
#include "support/devices.hpp"
#include "support/scratch.hpp"

namespace cortado::framework {

using test::expect_error;
using test::put_file;
using Values = std::vector<float>;

inline const Severity kLoudness = set_log_level(Severity::error);

inline std::unique_ptr<Net> make_net(const std::string& text, const RunOptions& options = {},
                                     proto::Phase phase = proto::TRAIN) {
  return std::make_unique<Net>(select_layers(parse_net(text), phase),
                               std::make_shared<Runtime>(options));
}

// An Input layer with one top.
inline std::string input(const std::string& name, const Dims& sizes) {
  std::string shape;
  for (const int64_t size : sizes) shape += " dim: " + std::to_string(size);
  return fmt::format(
      "layer {{ name: '{0}' type: 'Input' top: '{0}' input_param {{ shape {{{1} }} }} }}\n", name,
      shape);
}

inline Values all_parameters(Net& net) {
  Values all;
  for (const Parameter& parameter : net.distinct_parameters()) {
    const Values values = net.read(parameter).values;
    all.insert(all.end(), values.begin(), values.end());
  }
  return all;
}

inline void expect_near(const Values& got, const Values& wanted, double tolerance) {
  ASSERT_EQ(got.size(), wanted.size());
  for (size_t i = 0; i < got.size(); ++i)
    ASSERT_NEAR(got[i], wanted[i], tolerance) << "value " << i;
}

}  // namespace cortado::framework
