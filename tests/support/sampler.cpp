#include "support/sampler.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace cortado::test {

Dims Sampler::sizes(int64_t rank, int64_t largest) {
  Dims result(rank);
  for (int64_t& size : result) size = between(1, largest);
  return result;
}

Tensor Sampler::any_layout(DataType type, const Dims& sizes) {
  const int rank = static_cast<int>(sizes.size());
  std::vector<int> order(rank);
  std::iota(order.begin(), order.end(), 0);
  const int64_t kind = between(0, 2);
  if (kind == 1 && rank > 2) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  for (int i = 1; kind == 2 && i < rank; ++i) std::swap(order[i], order[between(0, i)]);
  const bool gapped = one_in(3);
  Dims strides(rank);
  int64_t stride = gapped ? between(1, 2) : 1;
  for (int i = rank - 1; i >= 0; --i) {
    strides[order[i]] = stride;
    stride = stride * std::max<int64_t>(sizes[order[i]], 1) + (gapped ? between(0, 3) : 0);
  }
  Tensor tensor = Tensor::strided(type, sizes, strides);
  if (one_in(4)) tensor.buffer_alignment = static_cast<int>(size_of(type));
  return tensor;
}

Tensor Sampler::fast_layout(DataType type, const Dims& sizes) {
  if (sizes.size() < 2) return Tensor::packed(type, sizes);
  if (!one_in(4)) return Tensor::channels_last(type, sizes);
  Dims wider = sizes;
  wider[1] += 24;
  return Tensor::channels_last(type, wider).slice(1, 16, sizes[1]);
}

void expect_values(const verify::Case& test_case, const Device& device, const std::string& output,
                   const std::vector<double>& values) {
  const auto expect_equal = [&](const std::vector<double>& got, const std::string& source) {
    ASSERT_EQ(got.size(), values.size());
    for (size_t i = 0; i < got.size(); ++i) {
      EXPECT_TRUE(static_cast<float>(got[i]) == static_cast<float>(values[i]) ||
                  (std::isnan(got[i]) && std::isnan(values[i])))
          << test_case.problem.to_string() << " # " << source << ": " << output << "[" << i
          << "] is " << got[i] << ", not " << values[i];
    }
  };
  verify::Trial trial(test_case, device);
  std::vector<double> reference = trial.expected(output);
  const std::vector<Operand> operands = test_case.problem.operands();
  const DataType type = std::ranges::find(operands, output, &Operand::name)->tensor.type;
  for (double& value : reference) value = round_to(type, value);
  expect_equal(reference, "reference");
  for (const Choice& choice : list_choices(test_case.problem, device)) {
    if (!choice.declined.empty()) continue;
    EXPECT_EQ(trial.run(Plan(test_case.problem, device, {.engine = choice.name()})), "");
    expect_equal(trial.result(output), choice.name());
  }
}

void expect_numeric_gradient(const GradientCheck& check) {
  std::mt19937_64 random(7);
  Values values;
  for (const auto* problems : {&check.forward, &check.backward}) {
    for (const Problem& problem : *problems) {
      problem.validate();
      for (const Operand& operand : problem.operands()) {
        for (double& value : values[operand.tensor]) value = verify::uniform(-1, 1)(0, random);
      }
    }
  }
  for (double& value : values[check.dy]) value = verify::uniform(-1, 1)(0, random);
  for (const auto& [tensor, given] : check.given) values[tensor] = given;
  const auto objective = [&] {
    for (const Problem& problem : check.forward) run_reference(problem, values);
    const std::vector<double>& y = values[check.y];
    return std::inner_product(y.begin(), y.end(), values[check.dy].begin(), 0.0);
  };
  objective();
  for (const Problem& problem : check.backward) run_reference(problem, values);
  const std::vector<double> dx = values[check.dx];
  ASSERT_TRUE(std::ranges::any_of(dx, [](double value) { return value != 0; }));
  constexpr double kStep = 1e-6;
  for (size_t i = 0; i < dx.size(); ++i) {
    double& x = values[check.x][i];
    x += kStep;
    const double above = objective();
    x -= 2 * kStep;
    const double below = objective();
    x += kStep;
    EXPECT_NEAR(dx[i], (above - below) / (2 * kStep), 1e-6)
        << check.backward.back().to_string() << " at " << i;
  }
}

}  // namespace cortado::test
