// Sampling and prefetching.
#include <algorithm>
#include <numeric>
#include <set>

#include "data/feed/image_feed.hpp"
#include "data/feed/prefetcher.hpp"
#include "data/formats/hdf5.hpp"
#include "data/random.hpp"
#include "support/devices.hpp"
#include "support/scratch.hpp"

namespace cortado::data {
namespace {

// Record i has the label i, and pixels that count up from 0. One record may be larger.
class Counting : public Dataset {
 public:
  explicit Counting(int64_t size, int64_t odd_one = -1) : size_(size), odd_one_(odd_one) {}

  int64_t size() const override { return size_; }
  Record read(int64_t index) const override {
    const int64_t side = index == odd_one_ ? 6 : 4;
    std::string pixels(side * side, '\0');
    std::iota(pixels.begin(), pixels.end(), 0);
    Record record{.sizes = {1, side, side}, .label = static_cast<int>(index)};
    record.own(pixels);
    return record;
  }
  std::string describe(int64_t index) const override { return "record " + std::to_string(index); }

 private:
  int64_t size_, odd_one_;
};

using Values = std::vector<float>;

// Loads batches through a prefetcher, and reads their fields back.
class Loader {
 public:
  Loader(const std::shared_ptr<const Feed>& feed, const Device& device, int threads = 1)
      : fields_(feed->fields()),
        memory_(device, batch_offsets(fields_).back()),
        stream_(device),
        prefetcher_(feed, device, 3, threads) {}

  std::vector<Values> load(int64_t batch, uint64_t key = 1) {
    prefetcher_.load(key, batch, memory_.data(), stream_);
    std::vector<std::byte> bytes(memory_.size());
    stream_.copy(bytes.data(), memory_.data(), bytes.size());
    stream_.synchronize();
    std::vector<Values> values;
    for (size_t i = 0; i < fields_.size(); ++i) {
      values.emplace_back(fields_[i].count());
      load_values(fields_[i], &bytes[batch_offsets(fields_)[i]], values[i].data());
    }
    return values;
  }

 private:
  std::vector<Tensor> fields_;
  Buffer memory_;
  Stream stream_;
  Prefetcher prefetcher_;
};

std::shared_ptr<Feed> images(int64_t size, const Sampling& sampling, int64_t odd_one = -1) {
  return std::make_shared<ImageFeed>(std::make_unique<Counting>(size, odd_one), sampling);
}

TEST(ResidentSet, BatchesIndexTheSamplesThatTheHostWouldCopy) {
  const Sampling sampling = {
      .batch = 5, .shuffle = true, .crop = 3, .pad = 1, .random_crop = true, .mirror = true};
  const auto feed = images(7, sampling);
  EXPECT_FALSE(feed->make_resident(7 * 16 - 1));
  EXPECT_FALSE(images(7, sampling, /*odd_one=*/3)->make_resident(1000));
  EXPECT_FALSE(images(7, {.augmentation = {.cutout = 2}})->make_resident(1000));
  const std::optional<ResidentSet> set = feed->make_resident(7 * 16);
  ASSERT_TRUE(set);
  EXPECT_EQ(set->tensor.sizes, (Dims{7, 1, 4, 4}));
  EXPECT_EQ(set->bytes[6 * 16 + 9], 9);
  Loader indexed(feed, Device::cpu()), copied(images(7, sampling), Device::cpu());
  for (int batch = 0; batch < 3; ++batch) {
    std::vector<Values> expected = copied.load(batch);
    expected[ImageFeed::kImages] = expected[ImageFeed::kLabels];  // a record's label is its index
    EXPECT_EQ(indexed.load(batch), expected);
  }
}

TEST(ResidentSet, EditsAreTheSameAsForSamplesThatTheHostCopies) {
  const Sampling sampling = {
      .batch = 5,
      .shuffle = true,
      .pad = 1,
      .random_crop = true,
      .mirror = true,
      .mix_field = true,
      .editing = Editing{.rotate = 20, .trivial_augment = true, .cutmix = 1}};
  const auto feed = images(7, sampling);
  ASSERT_TRUE(feed->make_resident(1000));
  std::vector<Values> expected = Loader(images(7, sampling), Device::cpu()).load(1);
  expected[ImageFeed::kImages] = expected[ImageFeed::kLabels];
  EXPECT_EQ(Loader(feed, Device::cpu()).load(1), expected);
  EXPECT_EQ(expected.back().size(), 5 * 3 * Edit::kWords);
}

TEST(Shuffle, AlternateMirrorShowsEachRecordFromBothSidesInTwoEpochs) {
  Loader loader(images(40, {.batch = 40, .shuffle = true, .alternate_mirror = true}),
                Device::cpu());
  std::vector<Values> sides(3, Values(40));
  for (int epoch = 0; epoch < 3; ++epoch) {
    const std::vector<Values> batch = loader.load(epoch);
    for (int n = 0; n < 40; ++n)
      sides[epoch][static_cast<size_t>(batch[ImageFeed::kLabels][n])] =
          batch[ImageFeed::kPlacements][3 * n + 2];
  }
  for (int record = 0; record < 40; ++record) EXPECT_EQ(sides[0][record] + sides[1][record], 1);
  EXPECT_EQ(sides[0], sides[2]);
  EXPECT_NEAR(std::ranges::count(sides[0], 1), 20, 10);
}

TEST(Shuffle, EachEpochIsANewPermutation) {
  for (const int64_t count : {1, 2, 7, 16, 17, 1000}) {
    std::set<std::vector<int64_t>> orders;
    for (int epoch = 0; epoch < 3; ++epoch) {
      std::vector<int64_t> order(count);
      for (int64_t i = 0; i < count; ++i) order[i] = record_at(epoch * count + i, count, true, 5);
      orders.insert(order);
      std::sort(order.begin(), order.end());
      for (int64_t i = 0; i < count; ++i) ASSERT_EQ(order[i], i);
    }
    EXPECT_TRUE(count < 7 || orders.size() == 3);
  }
}

TEST(Shuffle, EveryRecordComesFirstAboutEquallyOften) {
  std::vector<int> firsts(10);
  for (uint64_t key = 0; key < 10000; ++key) ++firsts[permuted(mix(key, 0), 0, 10)];
  for (const int count : firsts) EXPECT_NEAR(count, 1000, 120);
}

using Prefetch = test::OnEachDevice;
CORTADO_ON_EACH_DEVICE(Prefetch);

TEST_P(Prefetch, WrapsWithinABatchAndSeeks) {
  Loader loader(images(10, {.batch = 4}), device());
  EXPECT_EQ(loader.load(3)[ImageFeed::kLabels], (Values{2, 3, 4, 5}));
  EXPECT_EQ(loader.load(4)[ImageFeed::kLabels], (Values{6, 7, 8, 9}));
  EXPECT_EQ(loader.load(2)[ImageFeed::kLabels], (Values{8, 9, 0, 1}));
}

TEST_P(Prefetch, SamplesDependOnNeitherThreadsNorBatchSize) {
  Sampling sampling{.batch = 6, .shuffle = true, .pad = 1, .random_crop = true, .mirror = true};
  Loader whole(images(17, sampling), device(), 1);
  sampling.batch = 3;
  Loader halves(images(17, sampling), device(), 4);
  std::set<Values> placements;
  for (int batch = 0; batch < 40; ++batch) {
    std::vector<Values> joined = halves.load(2 * batch);
    const std::vector<Values> second = halves.load(2 * batch + 1);
    for (size_t i = 0; i < joined.size(); ++i) {
      joined[i].insert(joined[i].end(), second[i].begin(), second[i].end());
    }
    ASSERT_EQ(whole.load(batch), joined);
    const Values& placed = joined[ImageFeed::kPlacements];
    for (auto at = placed.begin(); at != placed.end(); at += 3) placements.emplace(at, at + 3);
  }
  EXPECT_EQ(placements.size(), 3 * 3 * 2);
  EXPECT_EQ(*placements.begin(), (Values{-1, -1, 0}));
  EXPECT_NE(whole.load(0, /*key=*/2), whole.load(0, /*key=*/3));
}

TEST_P(Prefetch, SizesMayDifferOnlyUnderACrop) {
  Loader cropped(images(2, {.batch = 2, .crop = 2}, 1), device());
  EXPECT_EQ(cropped.load(0)[ImageFeed::kImages], (Values{5, 6, 9, 10, 14, 15, 20, 21}));
  Loader whole(images(9, {.batch = 2}, 5), device());
  whole.load(0);
  whole.load(1);
  test::expect_error([&] { whole.load(2); }, "record 5 is u8 1x6x6");
  test::expect_error([] { images(1, {.crop = 5}); }, "crop_size 5 does not fit");
}

#ifdef CORTADO_WITH_HDF5
TEST(Hdf5Feed, ReadsEveryRowOfEveryFile) {
  const test::ScratchFolder folder;
  for (const auto& [name, rows] : {std::pair{"a.h5", Values{0, 1, 2}}, {"b.h5", Values{3, 4}}}) {
    Hdf5File file(name, Hdf5File::Mode::create);
    file.write("x", {{std::ssize(rows), 1}, rows});
    file.write("y", {{std::ssize(rows)}, rows});
    file.save();
  }
  test::put_file("list", "a.h5\nb.h5\n");
  EXPECT_EQ(Loader(hdf5_feed("list", {"x", "y"}, 4, false), Device::cpu()).load(1)[0],
            (Values{4, 0, 1, 2}));
  const std::vector<Values> epoch =
      Loader(hdf5_feed("list", {"x", "y"}, 5, true), Device::cpu()).load(2);
  EXPECT_EQ(epoch[0], epoch[1]);
  EXPECT_EQ(std::set(epoch[0].begin(), epoch[0].end()).size(), 5);
  test::expect_error([] { hdf5_feed("list", {"z"}, 1, false); },
                     "list:1: \"z\" in a.h5 is missing");
}
#endif

}  // namespace
}  // namespace cortado::data
