// The Formula layer, against the same formulas in double precision and their central differences.
#include <array>
#include <cmath>
#include <random>

#include "framework/net/core.hpp"
#include "framework/nets.hpp"

namespace cortado::framework {
namespace {

using Point = std::array<double, 3>;

struct Sample {
  std::string text;
  std::function<double(const Point&)> value;
};

// Each form is smooth and modest for any arguments, but for the kinks that it is there to have.
Sample random_formula(std::mt19937& random, int depth) {
  using Form = std::pair<const char*, double (*)(double, double, double)>;
  // clang-format off
  static const Form kForms[] = {
      {"({0} + {1})", [](double a, double b, double) { return a + b; }},
      {"({0} - {1} - {2})", [](double a, double b, double c) { return a - b - c; }},
      {"({0} + {1} * -{2})", [](double a, double b, double c) { return a + b * -c; }},
      {"({0} / (1 + {1}^2) / 2)", [](double a, double b, double) { return a / (1 + b * b) / 2; }},
      {"(-(1.5 + tanh({0})) ** sin({1}))", [](double a, double b, double) { return -std::pow(1.5 + std::tanh(a), std::sin(b)); }},
      {"pow(sigmoid({0}) + .5, -3)", [](double a, double, double) { return std::pow(1 / (1 + std::exp(-a)) + 0.5, -3); }},
      {"(exp(cos({0})) * expm1(erf({1})))", [](double a, double b, double) { return std::exp(std::cos(a)) * std::expm1(std::erf(b)); }},
      {"(log(2 + abs({0})) - log1p(softplus({1})))", [](double a, double b, double) { return std::log(2 + std::abs(a)) - std::log1p(std::log1p(std::exp(b))); }},
      {"(sqrt(1 + {0}^2) * rsqrt(2e0 + cos({1})))", [](double a, double b, double) { return std::sqrt(1 + a * a) / std::sqrt(2 + std::cos(b)); }},
      {"max({0}, min({1}, {2} + 0.1))", [](double a, double b, double c) { return std::max(a, std::min(b, c + 0.1)); }},
      {"(relu({0}) + clip({1}, -0.4, 0.6))", [](double a, double b, double) { return std::max(a, 0.0) + std::clamp(b, -0.4, 0.6); }},
      {"select({0} > 0, {0}, 0.2 * {0})", [](double a, double, double) { return a > 0 ? a : 0.2 * a; }},
      {"select({0} + 0.01 <= {1}, {2}, floor({0} + 0.123) * {1})", [](double a, double b, double c) { return a + 0.01 <= b ? c : std::floor(a + 0.123) * b; }}};
  // clang-format on
  if (depth == 0 || random() % 6 == 0) {
    const size_t i = random() % 3;
    return {i == 0 && random() % 2 == 0 ? "x" : fmt::format("x{}", i),
            [i](const Point& at) { return at[i]; }};
  }
  const Form& form = kForms[random() % std::size(kForms)];
  const std::array parts = {random_formula(random, depth - 1), random_formula(random, depth - 1),
                            random_formula(random, depth - 1)};
  return {fmt::format(fmt::runtime(form.first), parts[0].text, parts[1].text, parts[2].text),
          [parts, apply = form.second](const Point& at) {
            return apply(parts[0].value(at), parts[1].value(at), parts[2].value(at));
          }};
}

std::string formula_layer(const std::string& bottoms, const std::string& formula,
                          const std::string& more = "") {
  return fmt::format(
      "layer {{ name: 'f' type: 'Formula' bottom: [{}] top: 'y' formula_param {{\n formula: '{}' "
      "{} }} }}",
      bottoms, formula, more);
}

using Formulas = test::OnEachDevice;
CORTADO_ON_EACH_DEVICE(Formulas);

TEST_P(Formulas, RandomOnesHaveTheirValuesAndNumericGradients) {
  const Dims sizes[] = {{2, 3, 4}, {3, 1}, {2, 1, 4}};
  std::mt19937 random(1);
  std::uniform_real_distribution<float> uniform(-1.5, 1.5);
  for (int trial = 0; trial < 60; ++trial) {
    const Sample sample = random_formula(random, 1 + trial % 2);
    SCOPED_TRACE(sample.text);
    const auto net = make_net(input("a", sizes[0]) + input("b", sizes[1]) + input("c", sizes[2]) +
                                  formula_layer("'a', 'b', 'c'", sample.text),
                              {.device = device()});
    const std::string names[] = {"a", "b", "c"};
    Values x[3], dy(24), y(24), dx[3];
    for (int i = 0; i < 3; ++i) {
      for (int64_t j = 0; j < product(sizes[i]); ++j) x[i].push_back(uniform(random));
      dx[i].resize(x[i].size());
      net->set_input(names[i], {sizes[i], x[i]});
      net->keep(names[i]);
    }
    for (int j = 0; j < 24; ++j) {
      constexpr double kStep = 1e-7;
      const int places[] = {j, j / 4 % 3, j / 12 * 4 + j % 4};
      const Point at = {x[0][places[0]], x[1][places[1]], x[2][places[2]]};
      y[j] = static_cast<float>(sample.value(at));
      dy[j] = uniform(random);
      for (int i = 0; i < 3; ++i) {
        Point above = at, below = at;
        above[i] += kStep;
        below[i] -= kStep;
        dx[i][places[i]] +=
            static_cast<float>(dy[j] * (sample.value(above) - sample.value(below)) / (2 * kStep));
      }
    }
    const auto tolerance = [](const Values& values) {
      return 2e-5 *
             (1 + std::abs(std::ranges::max(values, {}, [](float v) { return std::abs(v); })));
    };
    net->forward();
    expect_near(net->blob("y").values, y, tolerance(y));
    net->backward({{"y", {sizes[0], dy}}});
    for (int i = 0; i < 3; ++i)
      expect_near(net->blob_gradient(names[i]).values, dx[i], 5 * tolerance(dx[i]));
  }
}

TEST_P(Formulas, OneBlobMayBeSeveralBottomsOfALoss) {
  const std::string layer =
      formula_layer("'a', 'a'", "select(x0 > 0, sqrt(x0), 0) * x1", "total: MEAN");
  const auto net =
      make_net(input("a", {2}) + std::string(layer).insert(layer.size() - 1, "loss_weight: 4"),
               {.device = device()});
  net->set_input("a", {{2}, {4, -1}});
  net->keep("a");
  EXPECT_FLOAT_EQ(net->forward_backward(), 16);
  expect_near(net->blob_gradient("a").values, {6, 0}, 1e-5);
}

// The values are Caffe's, but for ReLU6's and those of the layers that only PyTorch has.
TEST_P(Formulas, ActivationsKeepTheirSlopesAtTheKinks) {
  const std::tuple<std::string, Values, Values> cases[] = {
      {"'ReLU'", {0, 1}, {0, 1}},
      {"'ReLU' relu_param { negative_slope: 0.25 }", {0, -1}, {0.25, 0.25}},
      {"'ReLU' relu_param { negative_slope: -2 }", {0, -1}, {-2, -2}},
      {"'Clip' clip_param { min: -1 max: 2 }", {-1, 2}, {1, 1}},
      {"'Clip' clip_param { min: 0 max: 6 }", {0, 6}, {0, 0}},
      {"'ELU' elu_param { alpha: 3 }", {0, 200}, {3, 1}},
      {"'AbsVal'", {0, -1}, {0, -1}},
      {"'BNLL'", {0, 200}, {0.5, 1}},
      {"'HardSwish'", {-3, 3}, {0, 1}},
      {"'Power' power_param { power: 0.5 scale: 0 }", {0, 1}, {0, 0}}};
  for (const auto& [type, x, slopes] : cases) {
    SCOPED_TRACE(type);
    const auto net = make_net(
        input("x", {2}) + "layer { bottom: 'x' top: 'y' loss_weight: 1 type: " + type + " }",
        {.device = device()});
    net->set_input("x", {{2}, x});
    net->keep("x");
    net->forward_backward();
    expect_near(net->blob_gradient("x").values, slopes, 1e-6);
  }
}

TEST(Formula, TheseActivationsNeedNotKeepTheirInput) {
  for (const std::string type : {"'ReLU'", "'ReLU' relu_param { negative_slope: 0.1 }", "'Sigmoid'",
                                 "'TanH'", "'Exp'", "'Clip' clip_param { min: 0 max: 6 }",
                                 "'Formula' formula_param { formula: 'tanh(2 * x + 1)' }"}) {
    const auto net = make_net("force_backward: true " + input("x", {2}) +
                              "layer { bottom: 'x' top: 'y' loss_weight: 1 type: " + type + " }");
    const Pass pass = net->core().record({.backward = true, .blobs = {"x"}});
    int readers = 0;
    for (const Graph::Entry& node : pass.routine->graph.nodes()) {
      for (const Operand& operand : node.problem.operands())
        readers += node.label != "outputs" && operand.tensor == pass.inputs.at("x");
    }
    EXPECT_EQ(readers, 1) << type;
  }
}

TEST(Formula, AMistakeGetsItsLineAndColumn) {
  const std::pair<std::string, std::string> cases[] = {
      {"x0 + x2", "column 6: there is no \"x2\"; the names are x, x0, x1"},
      {"2 x", "column 3: an operator"},
      {"x *", "column 4: it ends"},
      {"sigmod(x)", "column 1: there is no function \"sigmod\""},
      {"max(x)", "column 1: max takes 2 arguments, not 1"},
      {"(x + (1)", "column 9: the ( at column 1"},
      {"0 < x < 1", "column 7: comparisons do not chain"},
      {"x * 1e99", "column 5: this is no number"},
      {std::string(100000, '('), "300 operations"}};
  for (const auto& [formula, words] : cases) {
    const auto make = [text = input("a", {2}) + formula_layer("'a', 'a'", formula)] {
      make_net(text);
    };
    expect_error(make, "<text>:3:");
    expect_error(make, words);
  }
  const std::string start = "layer { type: 'Formula' bottom: 'a' top: 'y' formula_param {\n";
  expect_error([&] { parse_net(start + "formula: 'x + z' } }"); }, "<text>:2:15: the formula");
  expect_error([&] { parse_net(start + "formula: 'x + '\n  '2 * z' } }"); }, "<text>:3:8: ");
}

}  // namespace
}  // namespace cortado::framework
