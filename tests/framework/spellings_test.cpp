// Several spellings of one block compile to the same launches, and give the same results.
#include "framework/fillers.hpp"
#include "framework/net/core.hpp"
#include "framework/nets.hpp"

namespace cortado::framework {
namespace {

std::string layer(const std::string& type, const std::string& bottoms, const std::string& top,
                  const std::string& settings = "") {
  return fmt::format("layer {{ name: '{2}' type: '{0}' bottom: [{1}] top: '{2}' {3} }}\n", type,
                     bottoms, top, settings);
}
std::string formula(const std::string& bottoms, const std::string& top, const std::string& text) {
  return layer("Formula", bottoms, top, "formula_param { formula: '" + text + "' }");
}
std::string reshape(const std::string& bottom, const std::string& top, const std::string& sizes) {
  return layer("Reshape", bottom, top, "reshape_param { shape { dim: [" + sizes + "] } }");
}
std::string permute(const std::string& bottom, const std::string& top, const std::string& order) {
  return layer("Permute", bottom, top, "permute_param { order: [" + order + "] }");
}
std::string conv(const std::string& bottom, const std::string& top) {
  return layer(
      "Convolution", bottom, top,
      "convolution_param { num_output: 64 kernel_size: 3 pad: 1 weight_filler { type: 'msra' } }");
}
std::string linear(const std::string& bottom, const std::string& top, int axis) {
  return layer(
      "InnerProduct", bottom, top,
      fmt::format(
          "inner_product_param {{ num_output: 64 axis: {} weight_filler {{ type: 'msra' }} }}",
          axis));
}

class Spellings : public test::OnEachDevice {
 protected:
  static std::string whole(const Dims& sizes, const std::string& block) {
    return input("x", sizes) + block +
           layer("Reduction", "'z'", "loss",
                 "loss_weight: 0.001 reduction_param { operation: SUMSQ }");
  }

  static std::multiset<std::string> launches(const std::string& text, const RunOptions& options) {
    const auto net = make_net(text, options);
    const Pass pass = net->core().record({.backward = true});
    net->core().context->compile();
    std::multiset<std::string> names;
    for (const Step& step : pass.routine->executable->steps())
      names.insert(step.problem.name() + " " + step.choice.name());
    return names;
  }

  Values gradients(const Dims& sizes, const std::string& text, bool fuse,
                   Precision precision = Precision::fp32) const {
    const auto net =
        make_net(text, {.device = device(), .precision = precision, .graph = {.fuse = fuse}});
    proto::FillerParameter noise;
    noise.set_type("gaussian");
    net->set_input("x", {sizes, fill(noise, sizes, 1)});
    Values all = {net->forward_backward() / 100};
    for (const Parameter& parameter : net->distinct_parameters())
      std::ranges::copy(net->gradient(parameter).values, std::back_inserter(all));
    return all;
  }

  void expect_alike(const Dims& sizes, const std::vector<std::string>& blocks) const {
    const Values plain = gradients(sizes, whole(sizes, blocks[0]), /*fuse=*/false);
    for (const std::string& block : blocks) {
      SCOPED_TRACE(block);
      expect_near(gradients(sizes, whole(sizes, block), /*fuse=*/true), plain, 2e-4);
      for (const Precision precision : {Precision::fp32, Precision::bf16}) {
        const RunOptions options = {.device = device(), .precision = precision};
        EXPECT_EQ(launches(whole(sizes, block), options),
                  launches(whole(sizes, blocks[0]), options));
      }
    }
  }
};
CORTADO_ON_EACH_DEVICE(Spellings);

TEST_P(Spellings, OfAResidualBlock) {
  const std::string branch = conv("'x'", "r") + conv("'r'", "c"), next = conv("'y'", "z");
  const std::string sum = layer("Eltwise", "'c', 'r'", "s");
  expect_alike(
      {2, 64, 6, 6},
      {branch + sum + layer("ReLU", "'s'", "y") + next,
       branch + layer("Eltwise", "'r', 'c'", "s") + formula("'s'", "y", "max(0, x)") + next,
       branch + formula("'r', 'c'", "y", "relu(x0 + x1)") + next,
       branch + formula("'c', 'r'", "y", "max(2 - 2, 1 * x1 + x0 / (3 - 2))") + next,
       branch + sum + permute("'s'", "p", "0, 2, 3, 1") + layer("ReLU", "'p'", "q") +
           permute("'q'", "y", "0, 3, 1, 2") + next,
       branch + sum + reshape("'s'", "p", "2, 64, 36") + layer("ReLU", "'p'", "q") +
           reshape("'q'", "y", "2, 64, 6, 6") + next,
       branch + sum + layer("ReLU", "'s'", "one") + layer("Power", "'one'", "y") + next});
}

TEST_P(Spellings, OfABlockWithBatchNorm) {
  const std::string branch = conv("'x'", "r") + conv("'r'", "c") + layer("BatchNorm", "'c'", "n") +
                             layer("Scale", "'n'", "b", "scale_param { bias_term: true }");
  const std::string sum = layer("Eltwise", "'b', 'r'", "s"), next = conv("'y'", "z");
  const std::string back = layer("ReLU", "'p'", "q") + reshape("'q'", "y", "2, 64, 6, 6") + next;
  expect_alike({2, 64, 6, 6},
               {branch + sum + layer("ReLU", "'s'", "y") + next,
                branch + formula("'r', 'b'", "y", "max(x0 + x1, 0)") + next,
                branch + sum + layer("Flatten", "'s'", "p") + back,
                branch + layer("Flatten", "'b'", "f") + layer("Flatten", "'r'", "g") +
                    layer("Eltwise", "'f', 'g'", "p") + back});
}

// Against fp32. No activation's slope jumps, so that rounding tips no tie.
TEST_P(Spellings, FuseInTf32AtNoCostInAccuracy) {
  const Dims sizes = {4, 64, 12, 12};
  const std::string text =
      whole(sizes, conv("'x'", "r") + layer("BatchNorm", "'r'", "m") +
                       formula("'m'", "a", "x * sigmoid(x)") + conv("'a'", "c") +
                       layer("BatchNorm", "'c'", "n") +
                       layer("Scale", "'n'", "b", "scale_param { bias_term: true }") +
                       layer("Eltwise", "'b', 'r'", "y") + conv("'y'", "z"));
  const Values exact = gradients(sizes, text, /*fuse=*/false);
  const auto error = [&](bool fuse) {
    const Values got = gradients(sizes, text, fuse, Precision::tf32);
    double squares = 0, scale = 0;
    for (size_t i = 0; i < exact.size(); ++i) {
      squares += std::pow(got[i] - exact[i], 2);
      scale += std::pow(exact[i], 2);
    }
    return std::sqrt(squares / scale);
  };
  const double unfused = error(false);
  EXPECT_LT(unfused, 0x1p-9);
  EXPECT_LE(error(true), 1.5 * unfused + 1e-5);
}

TEST_P(Spellings, OfATransformersFeedForward) {
  const std::string flat = reshape("'x'", "rows", "-1, 64");
  expect_alike(
      {4, 8, 64},
      {flat + linear("'rows'", "r", 1) + linear("'r'", "h", 1) + layer("ReLU", "'h'", "a") +
           linear("'a'", "c", 1) + layer("Eltwise", "'c', 'r'", "z"),
       linear("'x'", "r", 2) + linear("'r'", "h", 2) + layer("ReLU", "'h'", "a") +
           linear("'a'", "c", 2) + layer("Eltwise", "'r', 'c'", "z"),
       linear("'x'", "r", 2) + linear("'r'", "h", 2) + permute("'h'", "p", "2, 0, 1") +
           formula("'p'", "q", "max(0, x)") + permute("'q'", "a", "1, 2, 0") +
           linear("'a'", "c", 2) + formula("'r', 'c'", "z", "x0 + x1")});
}

}  // namespace
}  // namespace cortado::framework
