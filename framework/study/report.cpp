#include "framework/study/report.hpp"

#include <openssl/evp.h>

#include "data/files.hpp"
#include "data/images/images.hpp"
#include "data/images/picture.hpp"
#include "framework/log.hpp"
#include "framework/study/json.hpp"
#include "framework/study/page.hpp"

namespace cortado::framework {
namespace {

Curves curves_of_metrics(const std::string& path, const std::vector<data::Line>& lines) {
  Curves curves;
  for (const data::Line& line : lines) {
    try {
      const auto [iteration, values] = parse_metrics(line.text);
      for (const auto& [name, value] : values) add_point(curves, name, iteration, value);
    } catch (const Error& error) {
      // A run that was killed may have left half a line.
      log_warning(fmt::format("{}:{}: {}", path, line.number, error.what()));
    }
  }
  return curves;
}

std::string data_uri(const data::Record& picture) {
  const std::string file = data::encode_image(picture, "jpg");
  std::string text((file.size() + 2) / 3 * 4, 0);
  EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()),
                  reinterpret_cast<const unsigned char*>(file.data()),
                  static_cast<int>(file.size()));
  return "data:image/jpeg;base64," + text;
}

ResultPictures pictures_of(const Results& results) {
  constexpr int64_t kSide = 192;
  ResultPictures pictures;
  for (const Mistake& mistake : results.mistakes) {
    std::vector<std::string>& uris = pictures.of_mistakes.emplace_back();
    if (mistake.image.sizes.empty()) continue;
    const data::Record small = data::thumbnail(mistake.image, kSide);
    if (results.task != data::Task::masks) {
      uris = {data_uri(small)};
    } else {
      uris = {data_uri(data::overlaid(small, mistake.true_mask)),
              data_uri(data::overlaid(small, mistake.predicted_mask))};
    }
  }
  for (int label = 1; results.task == data::Task::masks && label < std::ssize(results.names);
       ++label) {
    const auto [red, green, blue] = data::class_colour(label);
    pictures.legend.emplace_back(results.names[label],
                                 fmt::format("#{:02x}{:02x}{:02x}", red, green, blue));
  }
  return pictures;
}

}  // namespace

Curves read_curves(const std::string& path) {
  const std::vector<data::Line> lines = data::read_lines(path);
  const bool metrics = !lines.empty() && lines[0].text.starts_with('{');
  Curves curves = metrics ? curves_of_metrics(path, lines) : curves_of_log(lines);
  require(!curves.empty(),
          "{} holds no loss or test result; give the log of `cortado train` or `caffe train`, "
          "which they write to stderr, or a file from -metrics",
          path);
  return curves;
}

std::string report_page(const StepRecord* step, const std::map<std::string, Curves>& runs,
                        const Results* results) {
  // With no "<" in it, no name can end the script element that holds the data.
  std::string json;
  for (const char letter : report_json(
           step, runs, results, results != nullptr ? pictures_of(*results) : ResultPictures())) {
    if (letter == '<')
      json += "\\u003c";
    else
      json += letter;
  }
  constexpr std::string_view kMark = "{{data}}";
  std::string page = kReportPage;
  return page.replace(page.find(kMark), kMark.size(), json);
}

}  // namespace cortado::framework
