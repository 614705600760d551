#include "framework/spelling.hpp"

#include <algorithm>
#include <cctype>
#include <map>
#include <numeric>
#include <sstream>

namespace cortado::framework {
namespace {

// Edit distance, ignoring letter case.
size_t distance(const std::string& a, const std::string& b) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t replaced = diagonal + (lower(letter) != lower(b[j - 1]));
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

// Our words, and what PyTorch and Keras users write for them, in lower case.
const std::map<std::string, std::string> kOtherWords = {
    {"AbsVal", "abs"},
    {"Attention", "multiheadattention selfattention"},
    {"BatchNorm", "batchnorm1d batchnorm2d batchnorm3d batchnormalization bn"},
    {"Clip", "relu6 clamp hardtanh"},
    {"Concat", "cat concatenate"},
    {"Convolution", "conv conv1d conv2d conv3d convolution2d"},
    {"Deconvolution", "convtranspose1d convtranspose2d convtranspose3d conv2dtranspose"},
    {"Eltwise", "add sum mul multiply"},
    {"Embed", "embedding"},
    {"EuclideanLoss", "mse mseloss l2loss"},
    {"InnerProduct", "linear dense fc fullyconnected"},
    {"Permute", "transpose"},
    {"Pooling",
     "pool maxpool maxpool1d maxpool2d maxpool3d maxpooling2d avgpool avgpool1d avgpool2d "
     "avgpool3d averagepooling2d adaptiveavgpool2d globalaveragepooling2d"},
    {"ReLU", "leakyrelu"},
    {"SigmoidCrossEntropyLoss", "bceloss bcewithlogitsloss binarycrossentropy"},
    {"Softmax", "logsoftmax"},
    {"SoftmaxWithLoss", "crossentropy crossentropyloss nllloss categoricalcrossentropy"},
    {"base_lr", "lr learning_rate learningrate"},
    {"bias_term", "bias use_bias"},
    {"clip_gradients", "clip_grad_norm max_grad_norm clipnorm"},
    {"delta", "eps epsilon"},
    {"dilation", "dilation_rate"},
    {"dropout_ratio", "p rate dropout"},
    {"epochs", "num_epochs n_epochs max_epochs"},
    {"eps", "epsilon"},
    {"kernel_size", "kernel ksize pool_size filter_size"},
    {"lr_mult", "lr learning_rate"},
    {"lr_policy", "scheduler lr_scheduler schedule"},
    {"max_iter", "iterations steps max_steps"},
    {"mean_value", "mean"},
    {"momentum", "beta1 beta_1 betas"},
    {"momentum2", "beta2 beta_2"},
    {"moving_average_fraction", "momentum"},
    {"num_output", "out_channels out_features filters units hidden_size num_classes"},
    {"pad", "padding"},
    {"random_seed", "seed"},
    {"std_value", "std"},
    {"type", "optimizer optimiser"},
    {"weight_decay", "wd"}};

// The one of `known` that other frameworks call `word`, or null.
const std::string* our_word_for(const std::string& word, const std::vector<std::string>& known) {
  for (const std::string& name : known) {
    if (!kOtherWords.contains(name)) continue;
    std::istringstream others(kOtherWords.at(name));
    for (std::string other; others >> other;) {
      if (other.size() == word.size() && distance(word, other) == 0) return &name;
    }
  }
  return nullptr;
}

}  // namespace

std::string suggest(const std::string& word, const std::vector<std::string>& known,
                    const std::string& otherwise) {
  if (const std::string* ours = our_word_for(word, known)) return "Did you mean \"" + *ours + "\"?";
  std::string result = otherwise;
  size_t best = std::clamp<size_t>(word.size() / 2, 1, 3) + 1;
  for (const std::string& name : known) {
    if (word.size() > name.size() + best || name.size() > word.size() + best) continue;
    if (const size_t apart = distance(word, name); apart < best) {
      best = apart;
      result = "Did you mean \"" + name + "\"?";
    }
  }
  return result;
}

std::string suggest(const std::string& word, const std::vector<std::string>& known) {
  return suggest(word, known, known.empty() ? "There are none" : "The choices are " + join(known));
}

std::string take_name(const std::string& wish, std::set<std::string>& taken) {
  std::string name = wish;
  for (int repeat = 2; !taken.insert(name).second; ++repeat)
    name = wish + "_" + std::to_string(repeat);
  return name;
}

std::string join(const std::vector<std::string>& names, size_t limit) {
  std::string text;
  for (size_t i = 0; i < std::min(names.size(), limit); ++i) {
    text += (i > 0 ? ", " : "") + names[i];
  }
  if (names.size() > limit) text += " and " + std::to_string(names.size() - limit) + " more";
  return text;
}

std::vector<std::string> split_commas(const std::string& list) {
  std::vector<std::string> items;
  std::istringstream stream(list);
  for (std::string item; std::getline(stream, item, ',');) {
    if (!item.empty()) items.push_back(item);
  }
  return items;
}

}  // namespace cortado::framework
