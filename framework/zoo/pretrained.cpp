#include "framework/zoo/pretrained.hpp"

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>

#include "data/files.hpp"
#include "data/formats/safetensors.hpp"
#include "framework/log.hpp"
#include "framework/zoo/shipped.hpp"

namespace cortado::framework {
namespace {

Pretrained from_timm(const char* name, const std::string& theirs, size_t bytes,
                     const char* sha256) {
  // timm's repositories do not name ImageNet's classes. This one does, in the same order.
  const HubFile imagenet{"microsoft/resnet-50", "config.json", 69556,
                         "a1be0f56d516d0b55f9844ce0fbfe5fb359195cba6c6c102d41ae6c202c84d5e"};
  return {name, "Apache-2.0", {"timm/" + theirs, "model.safetensors", bytes, sha256}, imagenet};
}

}  // namespace

const std::vector<Pretrained>& pretrained_models() {
  static const std::vector<Pretrained> all = {
      from_timm("resnet18", "resnet18.a1_in1k", 46807446,
                "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612"),
      from_timm("resnet50", "resnet50.a1_in1k", 102469840,
                "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb"),
      from_timm("efficientnet_b0", "efficientnet_b0.ra_in1k", 21355344,
                "d569899762ea9b1384ee07f4af64805cf8caa1c55f9253ebb1080dc40e87a2cd"),
      from_timm("mobilenet_v3_large", "mobilenetv3_large_100.ra_in1k", 22058321,
                "f425af34cc1cead2b5d6211f789a1f30b94835dc32f9c0fcc5a916e4fd2dde85"),
      from_timm("convnext_tiny", "convnext_tiny.fb_in1k", 114374272,
                "08b9dc9c3a3a29421de7996761e176501896d1ae7fc3085cf56a643772329276"),
      from_timm("vit_small", "vit_small_patch16_224.augreg_in21k_ft_in1k", 88216496,
                "79c03c635cdfd798a364a9d8c4e5c0b7255b975ea2c9616046d4f77ab01435aa")};
  return all;
}

const Pretrained* pretrained_net(const std::string& name) {
  const auto found = std::ranges::find(pretrained_models(), name, &Pretrained::name);
  return found != pretrained_models().end() && names_shipped_model(name) ? &*found : nullptr;
}

const Pretrained* pretrained_weights(const std::string& name) {
  const Pretrained* model = pretrained_net(name);
  if (model == nullptr) return nullptr;
  std::error_code no_folder;
  for (const auto& entry : std::filesystem::directory_iterator(name, no_folder)) {
    if (data::has_safetensors_name(entry.path())) return nullptr;
  }
  return model;
}

WeightsFile read_pretrained(const Pretrained& model) {
  fetch({model.weights, model.classes});
  log_info(fmt::format("Using the weights of {} ({})", model.weights.repository, model.licence));
  WeightsFile file = read_weights_file(model.weights.path());
  file.path = model.name;
  const nlohmann::json names =
      nlohmann::json::parse(data::read_file(model.classes.path())).at("id2label");
  std::set<std::string> taken;
  for (size_t label = 0; label < names.size(); ++label) {
    // Each is a list of synonyms, and a crane is both a bird and a machine.
    const auto synonyms = names.at(std::to_string(label)).get<std::string>();
    const std::string name = synonyms.substr(0, synonyms.find(','));
    file.model.mutable_classes()->add_name(
        taken.insert(name).second ? name : fmt::format("{} ({})", name, label));
  }
  return file;
}

}  // namespace cortado::framework
