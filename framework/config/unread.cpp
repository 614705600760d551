#include "framework/config/unread.hpp"

#include <algorithm>
#include <cctype>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "framework/config/net_text.hpp"
#include "framework/log.hpp"
#include "framework/spelling.hpp"

namespace cortado::framework {
namespace {

// A type reads the message that is named after it, and any that lists it here.
const std::map<std::string, std::set<std::string>> kSharedMessages = {
    {"convolution_param", {"Deconvolution", "ConvolutionDepthwise", "Im2col"}},
    {"loss_param", {"SoftmaxWithLoss", "SigmoidCrossEntropyLoss", "InfogainLoss", "DiceLoss"}},
    {"norm_param", {"LayerNorm", "RMSNorm", "GroupNorm", "InstanceNorm"}},
    {"recurrent_param", {"LSTM", "GRU", "RNN"}},
    {"softmax_param", {"SoftmaxWithLoss"}},
    {"source_param", {"Data", "ImageData"}},
    {"transform_param", {"Data", "ImageData"}},
    {"views_param", {"MergeViews"}}};

// Makes "InnerProduct" and "inner_product" the same.
std::string folded(std::string name) {
  std::erase(name, '_');
  for (char& letter : name)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return name;
}

}  // namespace

std::vector<std::string> messages_of(const std::string& type) {
  const std::string own = folded(type + "_param");
  const auto& fields = *proto::LayerParameter::descriptor();
  std::vector<std::string> messages;
  for (int i = 0; i < fields.field_count(); ++i) {
    const std::string name(fields.field(i)->name());
    const bool shared = kSharedMessages.contains(name) && kSharedMessages.at(name).contains(type);
    if (shared) messages.push_back(name);
    if (!shared && name.ends_with("_param") && folded(name) == own)
      messages.insert(messages.begin(), name);
  }
  return messages;
}

void warn_of_unread_settings(const proto::NetParameter& net) {
  std::map<std::string, std::vector<std::string>> by_type;
  for (const proto::LayerParameter& layer : net.layer()) {
    if (!by_type.contains(layer.type())) by_type[layer.type()] = messages_of(layer.type());
    const std::vector<std::string>& read = by_type.at(layer.type());
    if (read.empty()) continue;
    std::vector<const google::protobuf::FieldDescriptor*> given;
    proto::LayerParameter::GetReflection()->ListFields(layer, &given);
    for (const auto* field : given) {
      const std::string name(field->name());
      if (!name.ends_with("_param") || std::ranges::count(read, name) > 0) continue;
      log_warning(
          fmt::format("{}: {} ignores {}, and reads only {}; remove it, or correct the type",
                      place_of(layer), layer.type(), name, join(read)));
    }
  }
}

}  // namespace cortado::framework
