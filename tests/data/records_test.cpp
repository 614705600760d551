// Files, databases and image decoding.
#include "data/files.hpp"
#include "data/formats/databases/database.hpp"
#include "data/formats/databases/datum.hpp"
#include "data/formats/databases/datum.pb.h"
#include "data/formats/image_files.hpp"
#include "data/images/images.hpp"
#include "support/scratch.hpp"

namespace cortado::data {
namespace {

using namespace std::string_literals;
using test::expect_error;
using test::idx_bytes;
using test::put_file;

class Records : public testing::Test {
  test::ScratchFolder folder_;
};

Record image(const Dims& sizes, const std::string& pixels) {
  Record record{.sizes = sizes};
  record.own(pixels);
  return record;
}

TEST_F(Records, TextLosesItsByteOrderMarkAndCarriageReturns) {
  EXPECT_EQ(read_text(put_file("a", "\xef\xbb\xbfone\r\ntwo\rthree\n")), "one\ntwo\nthree\n");
  expect_error([] { read_text(put_file("b", "\xff\xfeo\0"s)); }, "UTF-16");
  expect_error([] { read_text("missing"); }, "cannot read missing: No such file");
  expect_error([] { read_text("."); }, "Is a directory");
}

TEST_F(Records, FailedWriteLeavesTheOldFile) {
  write_file("kept", "old");
  const auto fail_halfway = [](const std::string& aside) {
    put_file(aside, "ne");
    throw Error("disk full");
  };
  expect_error([&] { replace_file("kept", fail_halfway); }, "disk full");
  EXPECT_EQ(read_file("kept"), "old");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator("."), {}), 1);
}

TEST_F(Records, WritingThroughALinkReplacesItsTarget) {
  namespace fs = std::filesystem;
  fs::permissions(put_file("target", "old"), fs::perms::owner_read | fs::perms::owner_write);
  fs::create_hard_link("target", "before");
  fs::create_symlink("target", "link");
  write_file("link", "new");
  EXPECT_TRUE(fs::is_symlink("link"));
  EXPECT_EQ(read_file("target"), "new");
  EXPECT_EQ(read_file("before"), "old");  // so a failure midway would have harmed nothing
  EXPECT_EQ(fs::status("target").permissions(), fs::status("before").permissions());
  expect_error([] { write_file("/dev/full", "x"); }, "No space left");
}

TEST_F(Records, IdxReadsGzippedOrNot) {
  put_file("images", idx_bytes({2, 1, 3}, "abcdef"));
  put_file("labels", idx_bytes({2}, "\x07\xc8"));
  for (int zipped = 0; zipped < 2; ++zipped) {
    const auto dataset = open_idx("images", "labels");
    ASSERT_EQ(dataset->size(), 2);
    EXPECT_EQ(dataset->read(1).sizes, (Dims{1, 1, 3}));
    EXPECT_EQ(dataset->read(1).pixels, "def");
    EXPECT_EQ(dataset->read(1).label, 200);
    if (zipped == 0) {
      ASSERT_EQ(std::system("gzip images labels"), 0);
    }
  }
  expect_error([] { open_idx(put_file("cut.gz", read_file("images.gz").substr(0, 25)), ""); },
               "cut.gz");
  expect_error([] { open_idx(put_file("short", idx_bytes({2, 1, 3}, "abc")), ""); },
               "promises 2x1x3");
  expect_error([] { open_idx("images", put_file("few", idx_bytes({1}, "a"))); }, "holds 1 labels");
  expect_error([] { open_idx("labels", "images"); }, "is it the file of labels");
}

TEST_F(Records, CifarJoinsItsFiveFiles) {
  for (char part = 1; part <= 5; ++part) {
    put_file("data_batch_" + std::to_string(part) + ".bin", part + std::string(3072, 'a' + part));
  }
  const auto dataset = open_cifar10(".");
  ASSERT_EQ(dataset->size(), 5);
  EXPECT_EQ(dataset->read(3).label, 4);
  EXPECT_EQ(dataset->read(3).pixels, std::string(3072, 'e'));
  expect_error([] { open_cifar10(put_file("cut", "abc")); }, "3073");
}

TEST_F(Records, DatumAgreesWithProtobuf) {
  proto::Datum datum;
  Record record = image({1, 2, 2}, "wxyz");
  record.label = -3;
  ASSERT_TRUE(datum.ParseFromString(raw_datum(record)));
  EXPECT_EQ(datum.ShortDebugString(), "channels: 1 height: 2 width: 2 data: \"wxyz\" label: -3");

  datum.clear_data();
  const float values[] = {0.5, -1, 2, 1000.25};
  for (const float value : values) datum.add_float_data(value);
  const std::string bytes = datum.SerializeAsString();
  std::string png = encode_image(image({1, 1, 2}, "xy"), "png");
  png.insert(33, "\0\0\0\0IDAT\x35\xaf\x06\x1e"s);  // an empty chunk, after the header's
  EXPECT_EQ(decode_image(png, {}).pixels, "xy");
  png[33] = '\x7f';
  expect_error([&] { decode_image(png, {}); }, "cut short");
  const Record floats = parse_datum(bytes);
  EXPECT_EQ(floats.type, DataType::f32);
  EXPECT_EQ(floats.label, -3);
  EXPECT_EQ(floats.pixels, std::string_view(reinterpret_cast<const char*>(values), sizeof(values)));
  for (size_t cut = 0; cut < bytes.size(); ++cut) {
    EXPECT_THROW(parse_datum(bytes.substr(0, cut)), Error) << cut;
  }
}

TEST_F(Records, DatabasesReadBackInKeyOrder) {
  std::vector<Backend> backends = {Backend::lmdb};
#ifdef CORTADO_WITH_LEVELDB
  backends.push_back(Backend::leveldb);
#endif
  for (const Backend backend : backends) {
    const std::string folder = backend == Backend::lmdb ? "lmdb" : "leveldb";
    {
      DatabaseWriter writer(folder, backend);
      // Three of these outgrow LMDB's first map.
      for (const char key : {'c', 'a', 'b'}) {
        writer.put({key}, raw_datum(image({1, 1000, 1000}, std::string(1000000, key))));
      }
      writer.finish();
    }
    const auto first = open_datums(folder), second = open_datums("./" + folder);
    ASSERT_EQ(first->size(), 3);
    EXPECT_EQ(first->read(0).pixels.back(), 'a');
    EXPECT_EQ(second->read(2).pixels.back(), 'c');
    expect_error([&] { const DatabaseWriter again(folder, backend); }, "exists already");
    {
      const DatabaseWriter unfinished("unfinished", backend);
    }
    EXPECT_FALSE(path_exists("unfinished"));
  }
  std::filesystem::resize_file("lmdb/data.mdb", 100000);
  expect_error([] { open_datums("lmdb"); }, "cut short");
  expect_error([] { open_datums("."); }, "neither an LMDB");
}

TEST_F(Records, ListsSplitAtTheLastBlank) {
  const auto images =
      read_image_list(put_file("list", "\xef\xbb\xbfmy cat 2.jpg 7\r\n\r\nb.png\t -1 \n")).files;
  ASSERT_EQ(images.size(), 2);
  EXPECT_EQ(images[0].path, "my cat 2.jpg");
  EXPECT_EQ(images[0].label, 7);
  EXPECT_EQ(images[1].path, "b.png");
  EXPECT_EQ(images[1].label, -1);
  expect_error([] { read_image_list(put_file("bad", "a.jpg 1\n\na.jpg cat\n")); }, "bad:3:");
  expect_error([] { read_image_list(put_file("bare", "12\n")); }, "bare:1:");
}

TEST_F(Records, ImagesDecodeToBgrPlanes) {
  const std::string red_then_blue = "P6 2 1 255\n\xff\0\0\0\0\xff"s;
  const Record colour = decode_image(red_then_blue, {});
  EXPECT_EQ(colour.pixels, "\0\xff\0\0\xff\0"s);
  EXPECT_EQ(decode_image(red_then_blue, {.channels = 1}).pixels, "\x4c\x1d");
  EXPECT_EQ(decode_image("P5 1 1 255\nA", {.channels = 3}).pixels, "AAA");
  for (const char* format : {"png", "bmp"}) {
    EXPECT_EQ(decode_image(encode_image(colour, format), {}).pixels, colour.pixels);
  }
  // As cv2.resize gives it.
  EXPECT_EQ(decode_image("P5 2 1 255\n\0\x64"s, {0, 1, 4}).pixels, "\0\x19\x4b\x64"s);
}

TEST_F(Records, JpegIsTurnedUpright) {
  std::string pixels;
  for (int i = 0; i < 8 * 16; ++i) pixels += i % 16 < 8 ? '\0' : '\x70';
  std::string file = encode_image(image({1, 8, 16}, pixels), "jpg");
  file.insert(2,
              "\xff\xe1\0\x1e"
              "Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0"s);
  const Record turned = decode_image(file, {.channels = 1});
  ASSERT_EQ(turned.sizes, (Dims{1, 16, 8}));
  EXPECT_NEAR(turned.pixels[7], 0, 2);  // the left half is now on top
  EXPECT_NEAR(turned.pixels[15 * 8], 0x70, 2);
}

TEST_F(Records, CutImagesAreRefused) {
  std::string pixels;
  for (int i = 0; i < 3 * 40 * 40; ++i) pixels += static_cast<char>(i * i % 251);
  for (const char* format : {"jpg", "png", "bmp"}) {
    const std::string file = encode_image(image({3, 40, 40}, pixels), format);
    put_file("cut", file.substr(0, file.size() * 3 / 4));
    expect_error([] { open_images(read_image_list(put_file("list", "cut 0")), {})->read(0); },
                 "cut: ");
  }
  expect_error([] { decode_image("P5 20000 20000 255\n", {}); }, "limit");
}

TEST_F(Records, AHeaderMustNotPromiseMoreThanItsFileHolds) {
  EXPECT_EQ(decode_image("P5 # a comment\r2\t1 255\nxy", {}).pixels, "xy");
  expect_error([] { decode_image("P5 2 1 255\nx", {}); }, "cut short");
  expect_error([] { decode_image("P5 2 1 #", {}); }, "cut short");
  EXPECT_EQ(decode_image("P5 1 1 65535\nxy", {}).pixels, "x");
  expect_error([] { decode_image("P6 44444444444444444444 1 255\nxyz", {}); }, "damaged");
  std::string bmp = encode_image(image({3, 2, 4}, std::string(24, 'x')), "bmp");
  bmp.replace(2, 4, 4, '\0');  // many programs leave the file's size out
  EXPECT_EQ(decode_image(bmp, {}).pixels, std::string(24, 'x'));
  bmp.pop_back();
  expect_error([&] { decode_image(bmp, {}); }, "cut short");
  expect_error([] { decode_image("GIF89a\1\x30\1\x30\0\0\0;"s, {}); }, "cut short");
  // One value, whose packed float_data holds five bytes.
  expect_error([] { parse_datum("\x08\1\x10\1\x18\1\x32\5five."); }, "damaged");
}

}  // namespace
}  // namespace cortado::data
