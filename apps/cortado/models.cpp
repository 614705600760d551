// cortado models: lists the models that a name stands for.
#include "apps/cortado/commands.hpp"
#include "apps/cortado/output.hpp"
#include "framework/log_output.hpp"
#include "framework/quoting.hpp"
#include "framework/spelling.hpp"
#include "framework/zoo/pretrained.hpp"
#include "framework/zoo/shipped.hpp"

namespace cortado::app {

using namespace framework;

void list_models() {
  std::vector<Row> rows = {{"Model", "Size", "Licence", "Source on Hugging Face", "Fetched"}};
  std::vector<std::string> others = shipped_models();
  for (const Pretrained& model : pretrained_models()) {
    rows.push_back({model.name, format_bytes(model.weights.bytes), model.licence,
                    model.weights.repository,
                    data::path_exists(model.weights.path()) ? "yes" : "no"});
    std::erase(others, model.name);
  }
  print(fmt::format("Pretrained on ImageNet, and kept in {}:\n\n{}\nWithout weights: {}\n",
                    printable(hub_cache_folder()), table(rows), join(others)));
}

}  // namespace cortado::app
