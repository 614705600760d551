// cortado preview: draws a batch as the net sees it.
#include "framework/study/preview.hpp"

#include <filesystem>

#include "apps/cortado/commands.hpp"
#include "apps/cortado/output.hpp"
#include "data/images/own_pictures.hpp"
#include "data/unicode.hpp"
#include "framework/log.hpp"
#include "framework/quoting.hpp"

namespace cortado::app {

void preview(const PreviewFlags& flags) {
  const std::string ending =
      data::to_lower_ascii(std::filesystem::path(flags.out).extension().string());
  require(ending == ".png" || ending == ".jpg" || ending == ".jpeg",
          "-out is {}; end it with .png or .jpg", flags.out);
  require_outputs({flags.out});
  const framework::Preview shown = framework::preview_batch(flags);
  write_output(flags.out, data::encode_own_picture(shown.picture, ending.substr(1)));
  for (const auto& [record, labels] : shown.samples)
    print(framework::printable(record) + "\t" + framework::printable(labels) + "\n");
  framework::log_info("Wrote " + flags.out);
}

}  // namespace cortado::app
