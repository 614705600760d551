// Folders, lists and databases: what is in them, and what they know of their classes.
#include <sys/wait.h>
#include <unistd.h>

#include "cortado/require.hpp"
#include "data/feed/image_feed.hpp"
#include "data/files.hpp"
#include "data/formats/databases/database.hpp"
#include "data/formats/databases/datum.hpp"
#include "data/formats/image_files.hpp"
#include "data/images/images.hpp"
#include "data/sets/split.hpp"
#include "data/sets/survey.hpp"
#include "data/warnings.hpp"
#include "support/scratch.hpp"
#include "tests/data/image_samples.hpp"

#ifdef CORTADO_WITH_LEVELDB
#include <leveldb/db.h>
#endif

namespace cortado::data {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;
using test::expect_error;
using test::expect_holds;
using test::put_file;
using Names = std::vector<std::string>;
using Folders = std::map<int, std::string>;

std::string warnings;

class Sources : public testing::Test {
 protected:
  Sources() { warnings.clear(); }
  ~Sources() override { set_warning_handler(replaced_); }

  static void put_images(const Names& paths) {
    for (const fs::path path : paths) {
      fs::create_directories("." / path.parent_path());
      put_file(path, "P5 1 1 255\nx");
    }
  }
  // "PATH=LABEL " for each record.
  static std::string listed(const std::string& text) {
    std::string records;
    const LabelledFiles list = read_image_list(put_file("list", text));
    for (const auto& [path, label] : list.files)
      records += path + "=" + std::to_string(label) + " ";
    return records;
  }
  // The task's number, the names, and each record's tags or numbers.
  static std::string targets(const std::string& text, const Labelling& labelling = {}) {
    const LabelledFiles list = find_labelled_images(put_file("list", text), labelling);
    require_no_faults(list.faults);
    std::string told = std::to_string(static_cast<int>(list.task));
    for (const std::string& name : list.class_names) told += " " + name;
    for (const std::vector<int>& tags : list.tags) {
      told += " ";
      for (int tag = 0; tag < std::ssize(list.class_names); ++tag)
        told += std::ranges::count(tags, tag) ? "1" : "0";
    }
    for (const std::vector<float>& numbers : list.numbers) {
      for (const float number : numbers) told += fmt::format(" {:g}", number);
    }
    return told;
  }
  // One row of grey values.
  static void put_row(const fs::path& path, const std::string& values) {
    fs::create_directories("." / path.parent_path());
    put_file(path, fmt::format("P5 {} 1 255\n{}", values.size(), values));
  }
  static void put_classes(const std::string& folder, const std::map<std::string, int>& counts) {
    for (const auto& [name, count] : counts) {
      for (int i = 0; i < count; ++i)
        put_row(fmt::format("{}/{}/{}.pgm", folder, name, i), folder + name + std::to_string(i));
    }
  }
  static std::string joined(const Names& lines) {
    std::string text;
    for (const std::string& line : lines) text += line + "\n";
    return text;
  }
  static Classes classes_of(const std::string& text) {
    return open_images(find_labelled_images(put_file("list", text)), {})->classes();
  }
  static std::string datum(int label) {
    return raw_datum({.sizes = {1, 1, 1}, .pixels = "x", .label = label});
  }

 private:
  test::ScratchFolder folder_;
  WarningHandler replaced_ = set_warning_handler([](const std::string& text) { warnings += text; });
};

TEST_F(Sources, AFolderCountsWhatItLeavesOut) {
  put_images({"set/a/1.pgm", "set/a/no_extension", "set/a/2.jpg_large", "set/thumbs/deep/1.WEBP",
              "set/a/._1.pgm", "set/a/Thumbs.db", "set/__MACOSX/a/1.pgm", "set/.git/1.pgm"});
  put_file("set/README", "text");
  fs::create_directory_symlink("..", "set/a/up");
  EXPECT_EQ(open_images(find_labelled_images("set"), {})->size(), 4);
  EXPECT_EQ(warnings, "");

  put_images({"set/@eaDir/a/1.jpg", "set/a/@eaDir/1.pgm/S.jpg", "set/a/Thumbnails/1.jpg",
              "set/a/.hidden.png", "set/loose.png", "set/loose2.png", "set/a/raw.NEF"});
  put_file("set/a/notes.txt", "text");
  const auto set = open_images(find_labelled_images("set"), {});
  EXPECT_EQ(set->size(), 4);
  EXPECT_EQ(set->classes().names, (Names{"a", "thumbs"}));
  for (const char* words : {"thumbnails or deleted files (3)", "set/@eaDir",
                            "hidden files or folders (1)", "in no class's folder (2)",
                            "not readable images (2), such as set/a/raw.NEF, set/a/notes.txt"}) {
    expect_holds(warnings, words);
  }
  fs::create_symlink("unmounted", "set/b");
  expect_error([] { open_images(find_labelled_images("set"), {}); },
               "set/b is a link that leads nowhere");
}

TEST_F(Sources, AnAccentIsOneClassHoweverItIsWritten) {
  put_images({"set/cafe\u0301/1.pgm", "set/caff/1.pgm", "set/caf\u00e9/2.pgm"});
  const auto set = open_images(find_labelled_images("set"), {});
  EXPECT_EQ(set->classes().names, (Names{"caff", "caf\u00e9"}));
  EXPECT_EQ(set->size(), 3);
  EXPECT_EQ(classes_of("a.jpg,cafe\u0301\nb.jpg,caf\u00e9").names, Names{"caf\u00e9"});
}

TEST_F(Sources, ListsReadAlikeHoweverTheyWereWritten) {
  for (const char* text : {
           "x/a b.jpg 1\nc.png\t0",
           "x\\a b.jpg 1\r\nc.png 0\r\n",
           "# file label\nx/a b.jpg 1.000000000000000000e+00\n# more\nc.png 0.0",
           "file;label\r\nx/a b.jpg;1,0\r\n;\r\nc.png;0\r\n",
           "sep=;\nDatei;Klasse\nx/a b.jpg;1\nc.png;0",
           "Label\tFile name\n1\tx/a b.jpg\n0\tc.png",
           "x/a b.jpg | 1\nc.png | 0\xc2\xa0",
           ",file,label\n0,x/a b.jpg,1\n1,c.png,0",
           "Unnamed: 0,Bild,Art\n7,x/a b.jpg,1\n3,c.png,0",
           ",0,1\n0,x/a b.jpg,1\n1,c.png,0",
           "0,x/a b.jpg,1\n1,c.png,0",
           "\"\",\"file.name\",\"class.id\"\n\"1\",\"x/a b.jpg\",1\n\"2\",\"c.png\",0",
           "\"file\" \"label\"\n\"1\" \"x/a b.jpg\" 1\n\"2\" \"c.png\" 0",
           "Pets,,\nExported,2024,\n,,\nfile,label,fold\nx/a b.jpg,1,3\nc.png,0,4",
           "file,label\nx/a b.jpg,1\nfile,label\nc.png,0\nTotal,1",
           "id,name,path,class_id,class_name\n5,b.jpg,x/a b.jpg,1,cat\n6,c.png,c.png,0,dog",
           "file,note,label\nx/a b.jpg,\"one, \"\"two\"\"\nthree\",1\nc.png,,0",
           "file,label\nx/a b.jpg,big dog\nc.png,\"Ant, red\"",
       }) {
    EXPECT_EQ(listed(text), "x/a b.jpg=1 c.png=0 ") << text;
  }
  EXPECT_EQ(listed("a,b.jpg 1e+05\nc;d.jpg -1"), "a,b.jpg=100000 c;d.jpg=-1 ");
  put_images({"first", "second", "a\\b.jpg"});
  EXPECT_EQ(listed("first,dog\nsecond,cat\na\\b.jpg,cat"), "first=1 second=0 a\\b.jpg=0 ");
}

TEST_F(Sources, AListThatCouldBeMisreadIsRefused) {
  const std::pair<std::string, const char*> cases[] = {
      {"a.jpg,0,3\nb.jpg,1,4", "which column holds the labels"},
      {"file,cat,dog\na.jpg,1,0", "which column holds the labels"},
      {"file,class,category\na.jpg,1,0\nb.jpg,1,1", "which column holds the labels"},
      {"file,id,camera\na.jpg,7,0\nb.jpg,7,1", "which column holds the labels"},
      {",file\n0,a.jpg\n1,b.jpg", "no column holds labels"},
      {"file,label\na.jpg,1\nb.jpg,", "list:3:"},
      {"a.jpg,cat\nb.jpg,NA", "missing"},
      {"a.jpg,cat\nb.jpg,#N/A", "missing"},
      {"a.jpg,1.5", "whole number"},
      {"a.jpg,1 2", "whole number"},
      {"a.jpg,99999999999", "whole number"},
      {"a.jpg;1.000", "thousands"},
      {"a.jpg,0\nb.jpg,1O\nc.jpg,1", "list:2:"},
      {"a.jpg,cat\nb.jpg,Cat", "only in case"},
      {"a.jpg,caf\xe9", "CSV UTF-8"},
      {"a.jpg,0\nb.jpg;1", "list:1:"},
      {"a.jpg,0\nb,c.jpg,1", "more columns"},
      {"file,label,note\na.jpg,0,\"open\nb.jpg,1,", "not closed"},
      {"C:\\photos\\a.jpg,0", "Windows"},
      {"PK\3\4\0\0xl/workbook.xml"s, "spreadsheet"},
      {"\n,,\n", "list"}};
  for (const auto& bad : cases) expect_error([&] { listed(bad.first); }, bad.second);
}

TEST_F(Sources, TagsReadAlikeHoweverTheyWereWritten) {
  for (const char* text : {
           "file,tags\na.jpg,cat dog\nb.jpg,\nc.jpg,dog",
           "file;labels\na.jpg;dog, cat\nb.jpg;\nc.jpg;dog",
           "a.jpg,cat|dog\nb.jpg,\nc.jpg,dog",
           ",path,y\n0,a.jpg,\"['cat', 'dog']\"\n1,b.jpg,[]\n2,c.jpg,['dog']",
           "file,tag\na.jpg,cat\nb.jpg,\nc.jpg,dog\na.jpg,dog",
           "id,file,cat,dog,fold\n7,a.jpg,1,1,3\n8,b.jpg,0,0,2\n9,c.jpg,0.0,1.0,1",
           "file\tcat\tdog\na.jpg\tTRUE\tyes\nb.jpg\tFalse\tno\nc.jpg\tfalse\tY",
           "file,tags\na.jpg,cat\u00a0dog\nb.jpg,\nc.jpg,dog",
           "file,cat,dog,state\na.jpg,1,1,ok\nb.jpg,0,0,ok\nc.jpg,0,1,ok",
           "file,cat,dog\na.jpg,x,x\nb.jpg,,\nc.jpg,,X",
       }) {
    EXPECT_EQ(targets(text), "1 cat dog 11 00 01") << text;
  }
  EXPECT_EQ(targets("a.jpg,a b\nb.jpg,a\nc.jpg,b"), "1 a b 11 10 01");
  EXPECT_EQ(targets("a.jpg,hot dog\nb.jpg,dog\nc.jpg,cat"), "0 cat dog hot dog");
  EXPECT_EQ(targets("a.jpg,dog", {.task = Task::tags, .targets = {"fox", "dog"}}), "1 fox dog 01");
  expect_error([] { targets("a.jpg,cow", {.task = Task::tags, .targets = {"fox"}}); },
               "\"cow\" is not one of");
  expect_error([] { targets("file,tags\na.jpg,a;b\nb.jpg,a b"); }, "seems to be several tags");
  expect_error([] { targets("file,a,b\na.jpg,1,0\nb.jpg,0,1\nc.jpg,11,0\nd.jpg,1,1\ne.jpg,0,0"); },
               "list:4:");
  expect_error([] { targets("file,cat,dog\na.jpg,1,0\nb.jpg,,1"); }, "list:3:");
}

TEST_F(Sources, NumbersReadAlikeHoweverTheyWereWritten) {
  for (const char* text : {
           "file,x,y\na.jpg,1234.5,-2\nb.jpg,0.25,3",
           "file;x;y;notes\na.jpg;1\u202f234,5;-2;dark\nb.jpg;0,25;3;",
           "file;x;y\na.jpg;1.234,5;-2\nb.jpg;0,25;3,000",
           ",file,x,y,split\n0,a.jpg,\"1,234.50\",-2.0,train\n1,b.jpg,2.5e-1,+3,train",
           "file,x,y\na.jpg,\"$1,234.50\",-2%\nb.jpg,$.25,3 %",
           "file;x;y\na.jpg;1.234,50\u00a0€;-€2\nb.jpg;0,25 €;€ 3",
           "file,x,y\na.jpg,1234.5 kg,USD -2\nb.jpg,0.25KG,USD 3",
       }) {
    EXPECT_EQ(targets(text), "2 x y 1234.5 -2 0.25 3") << text;
  }
  EXPECT_EQ(targets("file,age\na.jpg,30\nb.jpg,4"), "2 age 30 4");
  EXPECT_EQ(targets("file,label\na.jpg,40%\nb.jpg,0\nc.jpg,5%"), "2 label 40 0 5");
  EXPECT_EQ(targets("a.jpg,$12.50\nb.jpg,$3"), "2 0 12.5 3");
  EXPECT_EQ(targets("file,label\na.jpg,$5\nb.jpg,$10"), "0 $10 $5");
  EXPECT_EQ(targets("file,place\na.jpg,1st\nb.jpg,2nd\nc.jpg,v1.5"), "0 1st 2nd v1.5");
  EXPECT_EQ(targets("a.jpg,40%\nb.jpg,5%", {.task = Task::classes}), "0 40% 5%");
  expect_error([] { targets("file,share\na.jpg,40%\nb.jpg,0.4\nc.jpg,5%"); }, "another unit");
  EXPECT_EQ(targets("file,digit\na.jpg,3\nb.jpg,4"), "0");
  EXPECT_EQ(targets("file,width,height,price\na.jpg,640,480,9.5"), "2 price 9.5");
  EXPECT_EQ(targets("file,Age,label\na.jpg,30,cat", {.columns = {"age"}}), "2 Age 30");
  EXPECT_EQ(targets("file,X,Y\na.jpg,1,2", {.targets = {"y", "x"}}), "2 y x 2 1");
  expect_error([] { targets("file;price\na.jpg;1,250\nb.jpg;12,500"); },
               "decimals or for thousands");
  expect_error([] { targets("file,price\na.jpg,1.5\nb.jpg,2 kg\nc.jpg,NA\nd.jpg,1\ne.jpg,2"); },
               "2 faults");
  expect_holds(warnings, "list:4: \"c.jpg,NA\": a number is missing");
}

TEST_F(Sources, AColumnOfPartsChoosesTheRows) {
  const auto rows = [](const char* text, ListPart part) {
    std::string paths;
    const LabelledFiles list = find_labelled_images(put_file("list", text), {.part = part});
    require_no_faults(list.faults);
    for (const LabelledFile& file : list.files) paths += file.path[0];
    return paths;
  };
  for (const char* text : {
           "file,label,split\na.jpg,0,train\nb.jpg,1,val\nc.jpg,1,train\nd.jpg,,test",
           "Usage;file;kind\nTraining;a.jpg;cat\nPublicTest;b.jpg;dog\nTRAINING ;c.jpg;train",
           "a.jpg,train,0\nb.jpg,test,1\nc.jpg,train,1",
           "Datei;Klasse;Teil\na.jpg;Hund;Training\nb.jpg;Katze;Validierung\nc.jpg;Katze;Training",
           "file,label,set\na.jpg,0,train_set\nb.jpg,1,validación\nc.jpg,1,train_set",
           "name,label,is_valid\na.jpg,0,False\nb.jpg,1,True\nc.jpg,1,False",
           "file,is train,cat,dog\na.jpg,1,1,0\nb.jpg,0,0,1\nc.jpg,1,1,1",
       }) {
    EXPECT_EQ(rows(text, ListPart::training), "ac") << text;
    EXPECT_EQ(rows(text, ListPart::validation), "b") << text;
  }
  EXPECT_EQ(rows("a.jpg,0,val\nb.jpg,1,test\nc.jpg,1,train", ListPart::test), "b");
  EXPECT_EQ(rows("a.jpg,0,val\nb.jpg,1,test\nc.jpg,1,train", ListPart::all), "abc");
  EXPECT_EQ(rows("file,label,split\na.jpg,0,test\nb.jpg,1,test", ListPart::training), "ab");
  EXPECT_EQ(rows("file,label,id\na.jpg,train,1\nb.jpg,test,2", ListPart::training), "ab");
  expect_error([&] { rows("a.jpg,0,train\nb.jpg,1,val\nc.jpg,1,trian", ListPart::training); },
               "list:3:");
  expect_error([&] { rows("a.jpg,0,train\nb.jpg,1,val", ListPart::test); }, "no rows for a test");
}

TEST_F(Sources, AnUnreadColumnThatMayPartTheRowsIsNamed) {
  const auto read = [](const char* heading, const char* most, const char* rest,
                       ListPart part = ListPart::training) {
    return find_labelled_images(
        put_file("list", fmt::format("file,label,{0}\na.jpg,0,{1}\nb.jpg,1,{1}\nc.jpg,1,{2}",
                                     heading, most, rest)),
        {.part = part});
  };
  for (const auto& [heading, most, rest] : {std::tuple("Teil", "Training", "Prüfung"),
                                            {"partie", "apprentissage", "validation"},
                                            {"Data split", "0", "1"},
                                            {"use", "", "val"}}) {
    expect_error([faults = read(heading, most, rest).faults] { require_no_faults(faults); },
                 fmt::format("the column \"{}\" holds \"{}\", \"{}\"", heading, most, rest));
    EXPECT_TRUE(read(heading, most, rest, ListPart::all).faults.empty());
  }
  for (const auto& [most, rest] :
       {std::pair("学習", "検証"), {"bus", "train"}, {"valid", "blurred"}}) {
    const LabelledFiles list = read("kind", most, rest);
    EXPECT_TRUE(list.faults.empty()) << most;
    expect_holds(list.doubt, "the column \"kind\"");
  }
  const std::string named = put_file("list", "file,label,name\na.jpg,0,cat\nb.jpg,1,dog");
  EXPECT_EQ(find_labelled_images(named, {.part = ListPart::training}).doubt, "");
}

TEST_F(Sources, ImagesAreListedWithLabelsOrWithout) {
  put_images({"set/images/a 1.png", "set/images/b,2.jpg"});
  for (const char* text :
       {"a 1.png\nb,2.jpg\n", "file\r\n\"a 1.png\"\r\n\"b,2.jpg\"", "a 1.png 0\nb,2.jpg 1",
        "tag;id;split\nred;a 1;val\nbig;a 1;val\n;b,2;train"})
    EXPECT_EQ(listed_images(put_file("set/new.csv", text)),
              (Names{"set/images/a 1.png", "set/images/b,2.jpg"}))
        << text;
}

TEST_F(Sources, AListFindsItsFilesBesideIt) {
  put_images({"set/images/a.png", "set/images/b.jpg"});
  const LabelledFiles list =
      find_labelled_images(put_file("set/labels.csv", "id,breed\na,pug\nb,fox\nc.jpg,fox"));
  EXPECT_EQ(list.files.at(0).path, "set/images/a.png");
  EXPECT_EQ(list.files.at(1).path, "set/images/b.jpg");
  ASSERT_EQ(list.damaged.size(), 1);
  expect_holds(list.damaged[0], "set/images/c.jpg");
}

TEST_F(Sources, AMasksValuesBecomeLabels) {
  put_row("set/Images/a.pgm", "abc");
  const auto labels = [](const std::string& values, const Labelling& labelling = {}) {
    put_row("set/masks/a_mask.pgm", values);
    const auto set = open_images(find_labelled_images("set", labelling), {});
    return joined(set->classes().names) + set->read(0).mask;
  };
  EXPECT_EQ(labels("\0\xff\0"s), "0\n255\n\0\1\0"s);
  EXPECT_EQ(labels("\x0a\xff\2"), "2\n10\n\1\xff\0"s);
  EXPECT_EQ(labels("\0\1\2"s, {.ignored_value = 0}), "1\n2\n\xff\0\1"s);
  put_file("set/classes.txt", "sky\r\nroad\r\n");
  EXPECT_EQ(labels("\0\xff\0"s), "sky\nroad\n\0\1\0"s);
  EXPECT_EQ(labels("\1\xff\1"), "sky\nroad\n\1\xff\1");
  expect_error([&] { labels("\0\1\2"s); }, "a_mask.pgm holds the unknown value 2");
  put_file("set/classes.txt", "128 wet road\n0 sky\n255 car");
  EXPECT_EQ(labels("\xff\x80\0"s), "sky\nwet road\ncar\n\2\1\0"s);
  put_file("set/masks/a_mask.pgm", "P6 3 1 255\nabcabcabc");
  expect_holds(joined(find_labelled_images("set").damaged), "colours but no palette");
}

TEST_F(Sources, APalettesIndicesAreAMasksValues) {
  // From Pillow: 3x1 pixels of two bits, with the indices 0, 2 and 1 of a palette of colours.
  const std::string png = test::from_hex(
      "89504e470d0a1a0a0000000d4948445200000003000000010203000000668efc2700000009504c5445000000"
      "800000008000a65065530000000a49444154789c635001000026002528d7d86b0000000049454e44ae426082");
  EXPECT_EQ(decode_mask(png).pixels, "\0\2\1"s);
  EXPECT_EQ(image_size(png), (Dims{1, 3}));
  EXPECT_EQ(decode_mask(png, {1, 1, 6}).pixels, "\0\0\2\2\1\1"s);
}

TEST_F(Sources, AHeldOutShareIsStratifiedAndKeepsCopiesTogether) {
  put_classes("set", {{"a", 40}, {"b", 10}, {"c", 1}});
  for (int i = 0; i < 10; ++i)
    fs::copy_file(fmt::format("set/b/{}.pgm", i), fmt::format("set/b/{}_again.pgm", i));
  const auto set = open_images(find_labelled_images("set"), {});
  const Split split = hold_out(*set, 0.2, 0);
  std::map<int, int> counts;
  for (const int64_t index : split.held_out) ++counts[set->stratum(index)];
  EXPECT_EQ(counts, (std::map<int, int>{{0, 8}, {1, 4}}));
  for (const int64_t held : split.held_out) {
    for (const int64_t other : split.training)
      ASSERT_NE(set->read(held).pixels, set->read(other).pixels);
  }
  EXPECT_EQ(split.training.size() + split.held_out.size(), 61);
  EXPECT_EQ(hold_out(*set, 0.2, 0).held_out, split.held_out);
  EXPECT_NE(hold_out(*set, 0.2, 1).held_out, split.held_out);
  expect_error([&] { hold_out(*set, 0.001, 0); }, "leaves none");
  put_file("list", "file,age\nset/a/0.pgm,1\nset/a/1.pgm,2\nset/a/2.pgm,3\nset/a/3.pgm,4");
  EXPECT_EQ(hold_out(*open_images(find_labelled_images("list"), {}), 0.5, 0).held_out.size(), 2);
}

TEST_F(Sources, BalanceDrawsEachClassEquallyOften) {
  put_classes("set", {{"a", 9}, {"b", 2}, {"c", 1}});
  const ImageFeed feed(open_images(find_labelled_images("set"), {}), {.balance = true});
  std::map<std::string, int> draws;
  for (int position = 0; position < 54; ++position) ++draws[feed.describe(1, position)];
  ASSERT_EQ(draws.size(), 12);
  for (const auto& [path, count] : draws)
    EXPECT_EQ(count, path[4] == 'a' ? 2 : path[4] == 'b' ? 9 : 18);
}

TEST_F(Sources, ASurveyFindsThePartsAndNamesAllFaultsAtOnce) {
  put_classes("set/Train", {{"cat", 3}, {"dog", 2}});
  put_classes("set/VALID", {{"dog", 1}});
  put_classes("set/test", {{"cat", 4}});
  const Survey clean = survey("set");
  EXPECT_EQ(joined(clean.faults), "");
  EXPECT_EQ(clean.names, (Names{"cat", "dog"}));
  EXPECT_EQ(clean.training.counts, (std::vector<int64_t>{3, 2}));
  EXPECT_EQ(clean.validation.value().source, "set/VALID");
  EXPECT_EQ(clean.validation.value().counts, (std::vector<int64_t>{0, 1}));
  EXPECT_TRUE(clean.height == 1 && clean.width == 13);

  fs::create_directories("set/Train/emu");
  put_file("set/Train/cat/cut.pgm", "P5 9 9 255\nx");
  fs::copy_file("set/Train/dog/1.pgm", "set/VALID/dog/same.pgm");
  put_classes("set/VALID", {{"fox", 2}});
  const Names faults = survey("set").faults;
  EXPECT_EQ(faults.size(), 4);
  for (const char* words : {"emu holds no images", "cut.pgm: ", "\"fox\"",
                            "same.pgm is the same photo as set/Train/dog/1.pgm"})
    expect_holds(joined(faults), words);
}

TEST_F(Sources, ASurveyKnowsMasksAndNumbers) {
  for (int i = 0; i < 8; ++i) {
    put_row(fmt::format("set/images/train/{}.pgm", i), fmt::format("ab{}", i));
    if (i < 7)
      put_row(fmt::format("set/masks/train/{}.pgm", i), i == 0   ? "\0\1\x4d"s
                                                        : i == 1 ? "\0\1"s
                                                                 : "\0\1\1"s);
  }
  put_row("set/images/val/0.pgm", "xyz");
  put_row("set/masks/val/0.pgm", "\0\2\xff"s);
  const Survey masks = survey("set");
  EXPECT_EQ(masks.task, Task::masks);
  EXPECT_EQ(masks.names, (Names{"0", "1"}));
  EXPECT_EQ(masks.faults.size(), 4);
  for (const char* words :
       {"7.pgm has no mask", "unknown value 77", "1.pgm is 2x1 pixels", "unknown value 2,"})
    expect_holds(joined(masks.faults), words);

  put_images({"ages/images/a.pgm", "ages/images/b.pgm"});
  put_file("ages/people.csv", "file,age\na.pgm,10\nb.pgm,30");
  const Survey ages = survey("ages");
  EXPECT_EQ(ages.training.source, "ages/people.csv");
  EXPECT_EQ(ages.means, std::vector{20.0});
  EXPECT_EQ(ages.deviations, std::vector{10.0});
}

TEST_F(Sources, AListKnowsItsClasses) {
  EXPECT_EQ(classes_of("a.jpg dog\nb.jpg cat").names, (Names{"cat", "dog"}));
  EXPECT_EQ(classes_of("a.jpg 7\nb.jpg A\nc.jpg a\nd.jpg B").names, (Names{"7", "A", "B", "a"}));
  const Folders pets = {{0, "dog"}, {2, "cat"}};
  EXPECT_EQ(classes_of("x/cat/a.jpg 2\nx/dog/a.jpg 0\nx/cat/b/c.jpg 2").folders, pets);
  EXPECT_EQ(classes_of("x/cat/a.jpg 2\nx/dog/a.jpg 0\ny/cat/c.jpg 2").folders, pets);
  for (const char* text :
       {"x/a.jpg 0\nx/b.jpg 1", "x/a.jpg 0", "x/a.jpg 0\ny/a.jpg 1\nx/b.jpg 1"}) {
    EXPECT_EQ(classes_of(text).folders, Folders()) << text;
  }
}

TEST_F(Sources, ALabelOutsideTheClassesIsNotMapped) {
  put_images({"a.pgm"});
  ImageFeed feed(open_images({{{"a.pgm", 1}, {"a.pgm", -1}, {"a.pgm", 255}}}, {}), {});
  feed.set_labels({5, 6});
  std::vector<float> labels(3);
  for (int i = 0; i < 3; ++i) {
    std::byte pixel, placement[12];
    feed.fill(0, i, {&pixel, placement, reinterpret_cast<std::byte*>(&labels[i])});
  }
  EXPECT_EQ(labels, (std::vector<float>{6, -1, 255}));
}

TEST_F(Sources, ADatabaseKnowsItsClasses) {
  const auto classes = [](const std::string& folder, const std::string& third, const Names& names) {
    DatabaseWriter writer(folder + "/", Backend::lmdb);
    writer.name_classes(names);
    writer.put("00000000_dog/a.jpg", datum(0));
    writer.put("00000001_cat/a.jpg", datum(1));
    writer.put("00000002_" + third, datum(1));
    writer.finish();
    return open_datums(folder)->classes();
  };
  EXPECT_EQ(classes("own", "cat/b.jpg", {}).folders, (Folders{{0, "dog"}, {1, "cat"}}));
  EXPECT_EQ(classes("mixed", "dog/b.jpg", {}).folders, Folders());
  EXPECT_EQ(classes("named", "b.jpg", {"a", "größe"}).names, (Names{"a", "größe"}));
}

TEST_F(Sources, AKilledConversionCannotPassForADatabase) {
  const pid_t child = fork();
  if (child == 0) {
    DatabaseWriter writer("db", Backend::lmdb);
    writer.put("committed", std::string(size_t{64} << 20, 'x'));
    _exit(0);
  }
  waitpid(child, nullptr, 0);
  expect_error([] { open_datums("db"); }, "is unfinished");

  DatabaseWriter again("db", Backend::lmdb);
  expect_error([] { const DatabaseWriter rival("db", Backend::lmdb); }, "another conversion");
  again.put("new", datum(0));
  again.finish();
  EXPECT_EQ(open_datums("db")->size(), 1);
}

TEST_F(Sources, AnLmdbNeedsNoLocksAndNoticesAWriter) {
  DatabaseWriter writer("db", Backend::lmdb);
  writer.put("a", datum(3));
  writer.finish();
  const auto set = open_datums("db");
  EXPECT_EQ(set->read(0).label, 3);
  EXPECT_FALSE(path_exists("db/lock.mdb"));
  create_lmdb("db")->commit({{"b", datum(4)}});
  expect_error([&] { set->read(0); }, "another program is writing");
}

#ifdef CORTADO_WITH_LEVELDB
TEST_F(Sources, ALevelDbWithACutLogIsRefusedUntouched) {
  leveldb::DB* database = nullptr;
  leveldb::Options options;
  options.create_if_missing = true;
  ASSERT_TRUE(leveldb::DB::Open(options, "db", &database).ok());
  database->Put({}, "a", std::string(100000, 'x'));  // spans blocks of the log
  database->Put({}, "b", "y");
  delete database;
  const std::string path = "db/000003.log", log = read_file(path);
  for (const size_t size :
       {size_t{3}, size_t{32768}, size_t{65536}, log.size() - 20, log.size() - 1}) {
    put_file(path, log.substr(0, size));
    expect_error([] { Database::open("db"); }, "000003.log is cut short");
    EXPECT_EQ(fs::file_size(path), size);
  }
  fs::remove(path);
  expect_error([] { Database::open("db"); }, "no .log file");
  put_file(path, log);
  EXPECT_EQ(Database::open("db")->size(), 2);
  const std::string current = read_file("db/CURRENT");
  const std::string manifest = "db/" + current.substr(0, current.size() - 1);
  fs::resize_file(manifest, fs::file_size(manifest) - 1);
  expect_error([] { Database::open("db"); }, "is cut short");
}
#endif

}  // namespace
}  // namespace cortado::data
