// Views of images, and the random changes of training.
#include "data/images/augment.hpp"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <map>
#include <random>

#include "data/feed/image_feed.hpp"
#include "data/files.hpp"
#include "data/formats/image_files.hpp"
#include "data/images/copies.hpp"
#include "data/images/images.hpp"
#include "data/images/resample.hpp"
#include "support/scratch.hpp"
#include "tests/data/jpeg_writer.hpp"

namespace cortado::data {
namespace {

Record waves(int64_t channels, int64_t height, int64_t width) {
  std::string pixels;
  for (int64_t i = 0; i < channels * height * width; ++i) {
    const int64_t c = i / (height * width), row = i / width % height, column = i % width;
    pixels += static_cast<char>(
        std::lround(128 + 60 * std::sin(row / 11.0 + c) + 60 * std::cos(column / 14.0)));
  }
  Record record{.sizes = {channels, height, width}};
  record.own(pixels);
  return record;
}

int pixel(const Record& record, size_t at) { return static_cast<uint8_t>(record.pixels[at]); }

// The definition: every pixel, weighted by a triangle around the output's centre.
double filtered(const Record& image, const View& view, int64_t c, int64_t i, int64_t j) {
  const auto weight = [](int64_t at, double start, double step, int64_t output) {
    return std::max(0.0,
                    1 - std::abs(at + 0.5 - start - (output + 0.5) * step) / std::max(step, 1.0));
  };
  double sum = 0, total = 0;
  for (int64_t h = 0; h < image.sizes[1]; ++h) {
    for (int64_t w = 0; w < image.sizes[2]; ++w) {
      const double both = weight(h, view.top, view.height / view.rows, i) *
                          weight(w, view.left, view.width / view.columns, j);
      sum += both * pixel(image, (c * image.sizes[1] + h) * image.sizes[2] + w);
      total += both;
    }
  }
  return sum / total;
}

TEST(Views, ResamplingFollowsItsDefinition) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 100; ++trial) {
    const int64_t height = 1 + random() % 20, width = 1 + random() % 20, crop = 1 + random() % 7;
    std::string noise(2 * height * width, '\0');
    for (char& value : noise) value = static_cast<char>(random());
    const Record image{.sizes = {2, height, width}, .pixels = noise};
    const View view = trial % 2 == 0
                          ? random_region(trial, height, width, 0.08, crop)
                          : resized_crop(trial, height, width, crop + trial % 3, crop, true);
    ASSERT_TRUE(view.top >= 0 && view.top + view.height <= height + 1e-9);
    ASSERT_TRUE(view.left >= 0 && view.left + view.width <= width + 1e-9);
    const Record got = resample(image, view);
    for (int64_t at = 0; at < 2 * crop * crop; ++at) {
      ASSERT_NEAR(pixel(got, at),
                  filtered(image, view, at / (crop * crop), at / crop % crop, at % crop), 0.501);
    }
  }
}

TEST(Views, AnAntialiasedDecodingCountsEveryPixel) {
  // The four pixels nearest to each output's centre are all black.
  std::string stripes(16 * 16, '\0');
  for (size_t i = 0; i < stripes.size(); i += 4) stripes[i] = '\xc8';
  const Record image{.sizes = {1, 16, 16}, .pixels = stripes};
  const std::string file = encode_image(image, "png");
  EXPECT_EQ(decode_image(file, {1, 2, 4}).pixels, std::string(8, '\0'));
  const Decoding decoding{.channels = 1, .height = 2, .width = 4, .antialias = true};
  const Record got = decode_image(file, decoding);
  ASSERT_EQ(got.sizes, (Dims{1, 2, 4}));
  for (int at = 0; at < 8; ++at)
    EXPECT_NEAR(pixel(got, at), filtered(image, whole_view(16, 16, 2, 4), 0, at / 4, at % 4),
                0.501);
  const auto last_row = [](int64_t /*height*/, int64_t /*width*/) {
    return View{1, 0, 1, 4, 1, 4};
  };
  EXPECT_EQ(decode_image(file, decoding, last_row).pixels, got.pixels.substr(4));
}

TEST(Views, APartlyDecodedJpegLooksLikeAWhollyDecodedOne) {
  const std::string plain = encode_image(waves(3, 152, 200), "jpg");
  for (const std::string& file : {plain, plain + "trailer", test::turned(plain, 6)}) {
    for (int trial = 0; trial < 24; ++trial) {
      const Decoding decoding{.channels = trial % 5 == 0 ? 1 : 3};
      const Record whole = decode_image(file, decoding);
      const Framing framing = [&](int64_t height, int64_t width) {
        return random_region(trial, height, width, 0.05, 14 << trial % 4);
      };
      const View view = framing(whole.sizes[1], whole.sizes[2]);
      const Record wanted = resample(whole, view), got = decode_image(file, decoding, framing);
      ASSERT_EQ(got.sizes, wanted.sizes);
      // At full scale only the rounding differs. A smaller scale is one more mild filter.
      const bool scaled = std::min(view.height, view.width) >= 2 * view.rows;
      double sum = 0;
      for (size_t i = 0; i < got.pixels.size(); ++i)
        sum += std::abs(pixel(got, i) - pixel(wanted, i));
      EXPECT_LE(sum / got.pixels.size(), scaled ? 2 : 0.01) << trial;
    }
  }
  const Framing corner = [](int64_t, int64_t) { return View{0, 0, 8, 8, 8, 8}; };
  test::expect_error([&] { decode_image(plain.substr(0, plain.size() / 2), {}, corner); },
                     "damaged");
}

TEST(Views, TheCentreCropIsTorchvisions) {
  // 375x500 becomes 256x341, whose middle 224 start at 16 and 58.
  const View view = resized_crop(0, 375, 500, 256, 224, false);
  EXPECT_DOUBLE_EQ(view.top, 16 * 375.0 / 256);
  EXPECT_DOUBLE_EQ(view.left, 58 * 500.0 / 341);
  EXPECT_DOUBLE_EQ(view.width, 224 * 500.0 / 341);
  // 58.5 went down to an even number, and 59.5 goes up.
  EXPECT_DOUBLE_EQ(resized_crop(0, 256, 343, 256, 224, false).left, 60);
}

// The values are those of torchvision's resize and center_crop on a Pillow image.
TEST(Views, BicubicGivesPillowsPixels) {
  std::string stripes;
  for (int i = 0; i < 7 * 11; ++i)
    stripes += (i % 11 * (i % 11) + 3 * (i / 11)) % 5 < 2 ? '\xff' : '\0';
  const auto scaled = [&](int64_t shorter, int64_t crop) {
    View view = resized_crop(0, 7, 11, shorter, crop, false);
    view.bicubic = true;
    const Record record = resample({.sizes = {1, 7, 11}, .pixels = stripes}, view);
    return std::vector<uint8_t>(record.pixels.begin(), record.pixels.end());
  };
  EXPECT_EQ(scaled(4, 3), (std::vector<uint8_t>{113, 113, 20, 97, 97, 125, 108, 108, 143}));
  EXPECT_EQ(scaled(9, 4),
            (std::vector<uint8_t>{0, 59, 59, 0, 61, 167, 167, 61, 237, 87, 87, 237, 61, 0, 0, 61}));
}

TEST(Views, ABicubicViewOfAJpegComesFromItsFullSize) {
  const std::string file = encode_image(waves(3, 304, 400), "jpg");
  const Record whole = decode_image(file, {3});
  for (int trial = 0; trial < 12; ++trial) {
    View view = random_region(trial, 304, 400, 0.05, 14 << trial % 4);
    view.bicubic = true;
    const Record wanted = resample(whole, view);
    const Record got = decode_image(file, {3}, [&](int64_t, int64_t) { return view; });
    ASSERT_EQ(got.sizes, wanted.sizes);
    double sum = 0;
    for (size_t i = 0; i < got.pixels.size(); ++i)
      sum += std::abs(pixel(got, i) - pixel(wanted, i));
    EXPECT_LE(sum / got.pixels.size(), 0.01) << trial;
  }
}

TEST(Augment, EachChangeKeepsWhatItShould) {
  using Pixels = std::vector<uint8_t>;
  const auto changed = [](const Augmentation& changes, int dice, const Dims& sizes, Pixels pixels) {
    augment(changes, dice, sizes, pixels.data());
    return pixels;
  };
  std::set<int> brightnesses, holes;
  for (int dice = 0; dice < 200; ++dice) {
    const Pixels bright = changed({.brightness = 0.2F}, dice, {1, 1, 2}, {100, 0});
    brightnesses.insert(bright[0]);
    EXPECT_EQ(bright[1], 0);
    const Pixels contrasted = changed({.contrast = 1}, dice, {1, 1, 2}, {80, 120});
    EXPECT_NEAR(contrasted[0] + contrasted[1], 200, 1);
    const Pixels rgb = changed({.saturation = 1, .rgb = true}, dice, {3, 1, 1}, {150, 100, 80});
    EXPECT_NEAR(0.299 * rgb[0] + 0.587 * rgb[1] + 0.114 * rgb[2], 112.67, 0.51);
    const Pixels cut = changed({.cutout = 3, .filler = {7}}, dice, {1, 5, 5}, Pixels(25));
    holes.insert(static_cast<int>(std::count(cut.begin(), cut.end(), 7)));
  }
  EXPECT_NEAR(*brightnesses.begin(), 80, 1);
  EXPECT_NEAR(*brightnesses.rbegin(), 120, 1);
  EXPECT_EQ(holes, (std::set{4, 6, 9}));
}

TEST(Augment, MixupSharesHaveBetasVariance) {
  for (const double alpha : {1e-4, 0.2, 1.0, 2.0}) {
    double variance = 0;
    for (int i = 0; i < 5000; ++i) variance += std::pow(mixup_share(i, alpha) - 0.5, 2) / 5000;
    EXPECT_NEAR(variance, 0.25 / (2 * alpha + 1), 0.005) << alpha;
  }
}

TEST(Augment, MixupBlendsTheImageWhoseLabelItReports) {
  const test::ScratchFolder folder;
  test::put_file("0.ppm", "P6 1 1 255\n\x10\x20\x30");
  test::put_file("1.ppm", "P6 1 1 255\n\x90\x20\x30");
  test::put_file("list", "path,label\r\n0.ppm,4\r\n\"1.ppm\", 5\r\n");
  const ImageFeed feed(open_images(find_labelled_images("list"), {}),
                       {.batch = 2, .swap_red_blue = true, .mix_field = true, .mixup = 1});
  std::byte pixels[3], placement[12];
  float label = 0, mix[2] = {};
  feed.fill(
      1, 0,
      {pixels, placement, reinterpret_cast<std::byte*>(&label), reinterpret_cast<std::byte*>(mix)});
  EXPECT_EQ(label, 4);
  EXPECT_EQ(mix[0], 5);
  EXPECT_GT(mix[1], 0);
  EXPECT_NEAR(static_cast<int>(pixels[0]), 0x10 + mix[1] * 0x80, 0.51);
  EXPECT_EQ(static_cast<int>(pixels[2]), 0x30);
}

// The values are those of torchvision's RandAugment(magnitude=9) on a 100x200 image.
TEST(Edits, RandAugmentHasTorchvisionsChangesAndStrengths) {
  std::map<int, int> counts;
  std::map<int, std::set<double>> amounts;
  std::set<std::vector<double>> warps;
  const auto rounded = [](int32_t fixed) { return std::round(1000.0 * fixed / Edit::kOne) / 1000; };
  for (int dice = 0; dice < 28000; ++dice) {
    const Edit edit =
        draw_edits({.rand_augment = 2, .rand_magnitude = 9}, dice, {}, 100, 200).at(2);
    ++counts[edit.kind];
    amounts[edit.kind].insert(edit.kind < Edit::posterize ? rounded(edit.v[0]) : edit.v[0]);
    const auto size = [&](int k) { return std::abs(rounded(edit.v[k])); };
    if (edit.kind == Edit::warp)
      warps.insert({size(1), size(3), size(1) + size(3) > 0 ? 0 : size(2) - size(5)});
  }
  for (int kind = Edit::copy; kind <= Edit::equalize; ++kind)
    EXPECT_NEAR(counts[kind], kind == Edit::warp ? 10000 : 2000, 300) << kind;
  for (int kind = Edit::brightness; kind <= Edit::sharpness; ++kind)
    EXPECT_EQ(amounts[kind], (std::set{0.73, 1.27}));
  EXPECT_EQ(amounts[Edit::posterize], std::set{7.0});
  EXPECT_EQ(amounts[Edit::solarize], std::set{179.0});
  // Shears of 0.09, a turn of 9 degrees, and shifts of 27 and 13 pixels.
  EXPECT_EQ(warps, (std::set<std::vector<double>>{
                       {0.09, 0, 0}, {0, 0.09, 0}, {0.156, 0.156, 0}, {0, 0, 27}, {0, 0, -13}}));
}

TEST(Edits, AnAffineMapTurnsAboutTheCropsCentreAndABoxLiesInside) {
  int erased = 0;
  for (int dice = 0; dice < 400; ++dice) {
    const std::vector<Edit> edits = draw_edits({.vertical_flip = true,
                                                .rotate = 180,
                                                .zoom = 0.5F,
                                                .shear = 20,
                                                .erase = 0.25F,
                                                .cutmix = 1},
                                               dice, {3, 5, dice % 2 == 0}, 21, 31);
    const int32_t* v = edits[0].v;
    EXPECT_NEAR((15.0 * v[0] + 10.0 * v[1] + v[2]) / Edit::kOne, 15 + 5, 1e-3);
    EXPECT_NEAR((15.0 * v[3] + 10.0 * v[4] + v[5]) / Edit::kOne, 10 + 3, 1e-3);
    erased += edits[1].kind == Edit::erase;
    for (const Edit& box : {edits[1], edits[2]}) {
      EXPECT_TRUE(0 <= box.v[0] && box.v[0] <= box.v[2] && box.v[2] <= 21);
      EXPECT_TRUE(0 <= box.v[1] && box.v[1] <= box.v[3] && box.v[3] <= 31);
    }
  }
  EXPECT_NEAR(erased, 100, 30);
}

class ReducedCopies : public testing::Test {
 protected:
  ReducedCopies() {
    setenv("CORTADO_CACHE_DIR", std::filesystem::absolute("cache").c_str(), 1);
    test::put_file(path, encode_image(waves(3, 1000, 1200), "jpg"));
  }
  ~ReducedCopies() override {
    setenv("CORTADO_CACHE_DIR", earlier_.c_str(), 1);
    unsetenv("CORTADO_PHOTO_CACHE_GB");
  }

  static Framing region(int dice) {
    return [dice](int64_t height, int64_t width) {
      return random_region(dice, height, width, 0.1, 64);
    };
  }
  std::string read(Copies* copies, const Framing& framing, const Decoding& decoding = {3}) const {
    return std::string(read_picture({path, decoding, framing}, copies).pixels);
  }
  static std::vector<std::filesystem::path> files() {
    std::error_code ignored;
    return {std::filesystem::directory_iterator("cache/photos", ignored), {}};
  }

  const Views views{.crop = 64, .min_area = 0.1, .random = true};
  const std::string path = "photo.jpg";

 private:
  const std::string earlier_ =
      std::getenv("CORTADO_CACHE_DIR") != nullptr ? std::getenv("CORTADO_CACHE_DIR") : "";
  const test::ScratchFolder folder_;
};

TEST_F(ReducedCopies, GiveOneViewWhereverTheyAreKept) {
  Copies in_memory(views), on_disk(views);
  in_memory.allow_memory(1 << 20);
  setenv("CORTADO_PHOTO_CACHE_GB", "0", 1);
  Copies nowhere(views);
  read(&in_memory, region(0));
  EXPECT_TRUE(files().empty());
  for (int dice = 0; dice < 8; ++dice) {
    const std::string view = read(&nowhere, region(dice)), direct = read(nullptr, region(dice));
    EXPECT_EQ(read(&in_memory, region(dice)), view);
    EXPECT_EQ(read(&on_disk, region(dice)), view);
    double error = 0;
    for (size_t i = 0; i < view.size(); ++i)
      error += std::abs(static_cast<uint8_t>(view[i]) - static_cast<uint8_t>(direct[i]));
    EXPECT_LT(error / view.size(), 4) << dice;
  }
  ASSERT_FALSE(files().empty());
  namespace fs = std::filesystem;
  EXPECT_EQ(fs::status("cache/photos").permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(files()[0]).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(ReducedCopies, LeaveATestsPixelsAsTheyAre) {
  const Framing centre = [](int64_t height, int64_t width) {
    return resized_crop(0, height, width, 72, 64, false);
  };
  Copies copies({.crop = 64, .resize = 72});
  for (int epoch = 0; epoch < 2; ++epoch) {
    EXPECT_EQ(read(&copies, centre), read(nullptr, centre));
    EXPECT_EQ(read(&copies, {}, {1, 30, 40}), read(nullptr, {}, {1, 30, 40}));
  }
  EXPECT_EQ(files().size(), 2);
}

TEST_F(ReducedCopies, NoticeAChangedPhotoAndADamagedCopy) {
  Copies copies(views);
  const std::string before = read(&copies, region(1));
  for (const std::filesystem::path& file : files()) {
    std::string bytes = read_file(file);
    if (bytes.size() > 4000) std::fill(bytes.begin() + 1000, bytes.end() - 1000, '\0');
    test::put_file(file, bytes);
  }
  EXPECT_EQ(read(&copies, region(1)), before);
  copies.allow_memory(1 << 20);
  EXPECT_EQ(read(&copies, region(1)), before);
  test::put_file(path, encode_image(waves(3, 1200, 1000), "jpg"));
  Copies fresh(views);
  EXPECT_NE(read(&copies, region(1)), before);
  EXPECT_EQ(read(&copies, region(1)), read(&fresh, region(1)));
}

TEST_F(ReducedCopies, KeepWithinTheirLimitAndPushOutOnlyOldOnes) {
  setenv("CORTADO_PHOTO_CACHE_GB", "0.0001", 1);
  const auto bytes = CopyStore::own(std::string(16000, 'x'));
  const auto fill = [&](const std::string& name) {
    CopyStore store;
    for (int i = 0; i < 10; ++i) store.keep({name + std::to_string(i), ""}, bytes);
    EXPECT_EQ(files().size(), 6);
    EXPECT_NE(store.find({name + "0", ""}), nullptr);
    EXPECT_EQ(store.find({name + "9", ""}), nullptr);
  };
  fill("a");
  for (const auto& file : files())
    std::filesystem::last_write_time(
        file, std::filesystem::last_write_time(file) - std::chrono::hours(1));
  fill("b");
}

}  // namespace
}  // namespace cortado::data
