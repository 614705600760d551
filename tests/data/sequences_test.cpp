// Text and sound.
#include "data/feed/sequences.hpp"

#include <cmath>
#include <set>

#include "data/files.hpp"
#include "data/formats/sound_file.hpp"
#include "support/scratch.hpp"

#ifdef CORTADO_WITH_SNDFILE
#include <sndfile.h>
#endif

namespace cortado::data {
namespace {

using test::expect_error;
using test::put_file;
using Values = std::vector<float>;

// Both fields of one sample.
std::pair<Values, Values> sample_of(const Feed& feed, int64_t position) {
  Values first(feed.fields()[0].count() / feed.batch_size(), -9);
  Values second(feed.fields()[1].count() / feed.batch_size(), -9);
  feed.fill(
      1, position,
      {reinterpret_cast<std::byte*>(first.data()), reinterpret_cast<std::byte*>(second.data())});
  return {first, second};
}

TEST(Text, TrainingNeverSeesWhatIsHeldOut) {
  const test::ScratchFolder folder;
  put_file("text", {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, '\xff'});
  const auto testing = text_feed("text", {.length = 2, .held_out = 0.5});
  EXPECT_EQ(testing->epoch_size(), 2);
  EXPECT_EQ(sample_of(*testing, 0), std::pair(Values{6, 7}, Values{7, 8}));
  EXPECT_EQ(sample_of(*testing, 3), std::pair(Values{8, 9}, Values{9, 10}));
  EXPECT_EQ(sample_of(*text_feed("text", {.length = 11}), 0).second.back(), 255);

  const auto training = text_feed("text", {.length = 2, .held_out = 0.5, .training = true});
  std::set<float> last_targets;
  for (int i = 0; i < 100; ++i) last_targets.insert(sample_of(*training, i).second.back());
  EXPECT_EQ(last_targets, (std::set<float>{2, 3, 4, 5}));
}

TEST(Text, NamesTheFault) {
  const test::ScratchFolder folder;
  put_file("short", "abcd");
  expect_error([] { text_feed("short", {.length = 4}); }, "short has 4 bytes");
  expect_error([] { text_feed("short", {.held_out = 1}); }, "held_out is 1");
  expect_error([] { text_feed("missing", {}); }, "missing");
}

#ifdef CORTADO_WITH_SNDFILE

// 16-bit samples at 16 kHz, given in sixteenths of the full scale.
void put_wav(const std::string& path, int channels, const std::vector<int>& samples) {
  const auto number = [](size_t value, int bytes) {
    return std::string(reinterpret_cast<const char*>(&value), bytes);
  };
  std::string data;
  for (const int sample : samples) data += number(sample * 2048L, 2);
  std::filesystem::create_directories(std::filesystem::path(path).parent_path());
  put_file(path, "RIFF" + number(36 + data.size(), 4) + "WAVEfmt " + number(16, 4) + number(1, 2) +
                     number(channels, 2) + number(16000, 4) + number(32000L * channels, 4) +
                     number(2L * channels, 2) + number(16, 2) + "data" + number(data.size(), 4) +
                     data);
}

TEST(Sound, IsMixedCutAndPadded) {
  const test::ScratchFolder folder;
  put_wav("all/long/a.wav", 1, {1, 2, 4, 8, -8});
  put_wav("all/stereo/a.WAV", 2, {4, 12, -8, 0});
  const auto feed = sound_feed(find_sounds("all"), {.samples = 3});
  EXPECT_EQ(feed->classes().names, (std::vector<std::string>{"long", "stereo"}));
  EXPECT_EQ(sample_of(*feed, 0), std::pair(Values{0.125, 0.25, 0.5}, Values{0}));
  EXPECT_EQ(sample_of(*feed, 1), std::pair(Values{0.5, -0.25, 0}, Values{1}));

  const auto cropping = sound_feed(find_sounds("all"), {.samples = 3, .random_crop = true});
  std::set<float> starts;
  for (int i = 0; i < 100; i += 2) starts.insert(sample_of(*cropping, i).first[0]);
  EXPECT_EQ(starts, (std::set<float>{0.0625, 0.125, 0.25}));
}

TEST(Sound, NamesTheFault) {
  const test::ScratchFolder folder;
  put_wav("all/a/1.wav", 1, {1});
  put_wav("all/a/2.wav", 1, {});
  put_file("all/a/3.wav", "not sound at all");
  expect_error([] { sample_of(*sound_feed(find_sounds("all"), {.sample_rate = 8000}), 0); },
               "1.wav is sampled at 16000 Hz");
  expect_error([] { sample_of(*sound_feed(find_sounds("all"), {}), 1); }, "2.wav");
  expect_error([] { sample_of(*sound_feed(find_sounds("all"), {}), 2); },
               "cannot read all/a/3.wav as sound");
  expect_error([] { sound_feed(find_sounds("all/a"), {}); },
               "put each class's sound files in a folder");
}

// Writes a rising tone, and returns what libsndfile decodes from its start.
Values put_tone(const std::string& path, int format) {
  Values tone(32000);
  for (size_t i = 0; i < tone.size(); ++i) tone[i] = 0.4F * std::sin(i * (0.1F + i * 1e-5F));
  SF_INFO info = {.samplerate = 16000, .channels = 1, .format = format};
  std::filesystem::create_directories(std::filesystem::path(path).parent_path());
  SNDFILE* file = sf_open(path.c_str(), SFM_WRITE, &info);
  sf_writef_float(file, tone.data(), std::ssize(tone));
  sf_close(file);
  file = sf_open(path.c_str(), SFM_READ, &info);
  tone.resize(2 * tone.size());
  tone.resize(sf_readf_float(file, tone.data(), std::ssize(tone)));
  sf_close(file);
  return tone;
}

void expect_centre(const Values& whole) {
  const Values crop = sample_of(*sound_feed(find_sounds("all"), {.samples = 1000}), 0).first;
  for (size_t i = 0; i < crop.size(); ++i) {
    ASSERT_NEAR(crop[i], whole[(whole.size() - crop.size()) / 2 + i], 1e-5) << i;
  }
}

constexpr int kMp3 = SF_FORMAT_MPEG | SF_FORMAT_MPEG_LAYER_III;

TEST(Sound, ACropIsWhatDecodingFromTheStartGives) {
  const test::ScratchFolder folder;
  for (const int format :
       {kMp3, SF_FORMAT_WAV | SF_FORMAT_GSM610, SF_FORMAT_WAV | SF_FORMAT_IMA_ADPCM,
        SF_FORMAT_OGG | SF_FORMAT_VORBIS, SF_FORMAT_OGG | SF_FORMAT_OPUS,
        SF_FORMAT_AU | SF_FORMAT_ULAW, SF_FORMAT_W64 | SF_FORMAT_FLOAT,
        SF_FORMAT_AIFF | SF_FORMAT_PCM_24, SF_FORMAT_FLAC | SF_FORMAT_PCM_16}) {
    SCOPED_TRACE(format);
    const Values whole = put_tone("all/a/no_extension", format);
    expect_centre(whole);
    const std::string file = read_file("all/a/no_extension");
    put_file("all/a/no_extension", file.substr(0, file.size() * 7 / 8));
    expect_error([] { sample_of(*sound_feed(find_sounds("all"), {.samples = 32000}), 0); },
                 "cut short");
  }
}

TEST(Sound, ALengthThatIsNotStatedIsCounted) {
  const test::ScratchFolder folder;
  const Values whole = put_tone("all/a/1.flac", SF_FORMAT_FLAC | SF_FORMAT_PCM_16);
  put_file("all/a/1.flac", read_file("all/a/1.flac").replace(22, 4, 4, '\0'));
  expect_centre(whole);

  // Frames of 576 silent samples, at 32 and at 64 kbit/s. The first misleads an estimate.
  const std::string small = "\xff\xf3\x48\xc4" + std::string(140, 0);
  const std::string large = "\xff\xf3\x88\xc4" + std::string(284, 0);
  std::string shrinking = large, growing = small;
  for (int i = 1; i < 30; ++i) shrinking += small, growing += large;
  for (const std::string& file : {shrinking, growing}) {
    EXPECT_EQ(SoundFile::open(put_file("a.mp3", file))->count_frames(), 30 * 576);
  }
}

#else

TEST(Sound, NamesTheMissingLibrary) {
  expect_error([] { sound_feed(find_sounds("all"), {}); }, "libsndfile");
}

#endif

}  // namespace
}  // namespace cortado::data
