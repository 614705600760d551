#include "data/formats/sound_file.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "cortado/require.hpp"
#include "data/formats/mistaken_files.hpp"

namespace cortado::data {
namespace {

constexpr int64_t kChunkFrames = 4096;

}  // namespace

void SoundFile::read(int64_t first, std::span<float> samples) {
  std::vector<float> frames(kChunkFrames * channels_);
  const int64_t end = first + std::ssize(samples);
  for (int64_t at = approach(first); at < end;) {
    const int64_t count = decode(frames.data(), std::min(kChunkFrames, end - at));
    require(count > 0, "{} is damaged or cut short: it ends after {} samples", path_, at);
    for (int64_t i = std::max<int64_t>(first - at, 0); i < count; ++i) {
      const float* frame = &frames[i * channels_];
      const float mean = std::accumulate(frame, frame + channels_, 0.0F) / channels_;
      require(std::isfinite(mean), "{} is damaged: sample {} is {}", path_, at + i, mean);
      samples[at + i - first] = mean;
    }
    at += count;
  }
}

}  // namespace cortado::data

#ifdef CORTADO_WITH_SNDFILE

#include <mpg123.h>
#include <sndfile.h>

#include <cstdlib>
#include <cstring>
#include <mutex>

namespace cortado::data {
namespace {

using OpenSound = std::unique_ptr<SNDFILE, decltype(&sf_close)>;

// Null on failure, with the reason.
OpenSound open_handle(const std::string& path, SF_INFO& info, std::string& reason) {
  // The library keeps that reason in one global.
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  info = {};
  OpenSound file(sf_open(path.c_str(), SFM_READ, &info), sf_close);
  if (!file) reason = sf_strerror(nullptr);
  return file;
}

OpenSound require_handle(const std::string& path, SF_INFO& info) {
  std::string reason;
  OpenSound file = open_handle(path, info, reason);
  if (!file) refuse_mistaken_file(path);
  require(file != nullptr, "cannot read {} as sound: {} Convert it to WAV or FLAC", path, reason);
  return file;
}

class LibrarySound : public SoundFile {
 public:
  LibrarySound(const std::string& path, OpenSound file, const SF_INFO& info)
      : file_(std::move(file)), info_(info) {
    path_ = path;
    sample_rate_ = info.samplerate;
    channels_ = info.channels;
    require_whole();
  }

  int64_t count_frames() override {
    if (seeks_exactly()) return info_.frames;
    std::vector<float> frames(kChunkFrames * channels_);
    int64_t total = 0;
    while (const int64_t count = decode(frames.data(), kChunkFrames)) total += count;
    file_ = require_handle(path_, info_);
    return total;
  }

 private:
  // The library shortens a file to what is there, and says so only in its log. A recorder that
  // writes to a pipe states about the largest length, and some count the header in.
  void require_whole() const {
    constexpr int64_t kUnknownLength = 0x7f000000, kHeaderBytes = 64;
    std::vector<char> log(1 << 14);
    sf_command(file_.get(), SFC_GET_LOG_INFO, log.data(), static_cast<int>(log.size()));
    for (const char* name : {"\ndata :", " SSND :", " Data Size   :", "\nriff :", " Riff size :"}) {
      const char* line = std::strstr(log.data(), name);
      if (line == nullptr) continue;
      char* rest = nullptr;
      const int64_t stated = std::strtoll(line + std::strlen(name), &rest, 10);
      constexpr std::string_view kCorrection = " (should be ";
      if (!std::string_view(rest).starts_with(kCorrection)) continue;
      const int64_t found = std::strtoll(rest + kCorrection.size(), nullptr, 10);
      require(stated - found <= kHeaderBytes || stated >= kUnknownLength,
              "{} is cut short: it has {} of its {} bytes; copy it again", path_, found, stated);
    }
    require((info_.format & SF_FORMAT_TYPEMASK) != SF_FORMAT_OGG || info_.frames < SF_COUNT_MAX,
            "{} is cut short: its last page is not whole; copy it again", path_);
  }

  // FLAC has the subtypes of PCM. If it was streamed, it has no length.
  bool seeks_exactly() const {
    const int coding = info_.format & SF_FORMAT_SUBMASK;
    const bool plain =
        coding <= SF_FORMAT_DOUBLE || coding == SF_FORMAT_ULAW || coding == SF_FORMAT_ALAW;
    return plain && info_.seekable != 0 && info_.frames > 0 && info_.frames < SF_COUNT_MAX;
  }

  int64_t approach(int64_t frame) override {
    if (frame == 0 || !seeks_exactly()) return 0;
    require(sf_seek(file_.get(), frame, SEEK_SET) == frame,
            "{} is damaged or cut short: it ends before its {} samples", path_, info_.frames);
    return frame;
  }

  int64_t decode(float* frames, int64_t most) override {
    const int64_t count = sf_readf_float(file_.get(), frames, most);
    require(sf_error(file_.get()) == SF_ERR_NO_ERROR, "{} is damaged or cut short: {}", path_,
            sf_strerror(file_.get()));
    return count;
  }

  OpenSound file_;
  SF_INFO info_;
};

class MpegSound : public SoundFile {
 public:
  explicit MpegSound(const std::string& path) {
    path_ = path;
    require(decoder_ != nullptr, "libmpg123 cannot start");
    check(mpg123_param(decoder_.get(), MPG123_ADD_FLAGS, MPG123_QUIET | MPG123_FORCE_FLOAT, 0));
    // A frame borrows bytes from those before it: at the lowest bit rates, from hundreds.
    constexpr long kLeadingFrames = 256;
    check(mpg123_param(decoder_.get(), MPG123_PREFRAMES, kLeadingFrames, 0));
    check(mpg123_open(decoder_.get(), path.c_str()));
    long rate = 0;
    int encoding = 0;
    check(mpg123_getformat(decoder_.get(), &rate, &channels_, &encoding));
    sample_rate_ = static_cast<int>(rate);
  }

  int64_t count_frames() override {
    // Only a file with an encoder's header, which also has the delay, states its length.
    long delay = -1;
    check(mpg123_getstate(decoder_.get(), MPG123_ENC_DELAY, &delay, nullptr));
    const int64_t stated = delay < 0 ? 0 : mpg123_length(decoder_.get());
    check(mpg123_scan(decoder_.get()));
    const int64_t found = mpg123_length(decoder_.get());
    require(found >= stated, "{} is cut short: it has {} of its {} samples; copy it again", path_,
            found, stated);
    return found;
  }

 private:
  void check(int status) const {
    require(status == MPG123_OK, "{} is damaged: {}", path_, mpg123_strerror(decoder_.get()));
  }

  int64_t approach(int64_t frame) override {
    const int64_t reached = mpg123_seek(decoder_.get(), frame, SEEK_SET);
    check(reached < 0 ? MPG123_ERR : MPG123_OK);
    return reached;
  }

  int64_t decode(float* frames, int64_t most) override {
    const size_t frame_bytes = channels_ * sizeof(float);
    size_t bytes = 0;
    const int status = mpg123_read(decoder_.get(), frames, most * frame_bytes, &bytes);
    require(status != MPG123_NEW_FORMAT,
            "{} changes its rate or its channels midway; convert it to WAV or FLAC", path_);
    if (status != MPG123_DONE) check(status);
    return static_cast<int64_t>(bytes / frame_bytes);
  }

  std::unique_ptr<mpg123_handle, void (*)(mpg123_handle*)> decoder_{mpg123_new(nullptr, nullptr),
                                                                    mpg123_delete};
};

bool holds_sound(const std::string& path) {
  SF_INFO info;
  std::string reason;
  return open_handle(path, info, reason) != nullptr;
}

}  // namespace

std::unique_ptr<SoundFile> SoundFile::open(const std::string& path) {
  SF_INFO info;
  OpenSound file = require_handle(path, info);
  // The subtypes of MPEG's three layers, which headers before 1.1 do not name.
  const int coding = info.format & SF_FORMAT_SUBMASK;
  if (coding >= 0x80 && coding <= 0x82) return std::make_unique<MpegSound>(path);
  return std::make_unique<LibrarySound>(path, std::move(file), info);
}

const FileKind& sound_kind() {
  static const FileKind kind = {"sound files",
                                {".wav", ".wave", ".w64", ".rf64", ".flac", ".ogg", ".oga", ".opus",
                                 ".aiff", ".aif", ".aifc", ".au", ".caf", ".mp3", ".mp2", ".sph"},
                                holds_sound};
  return kind;
}

}  // namespace cortado::data

#else

namespace cortado::data {

constexpr const char* kMissing =
    "this build cannot read sound; install libsndfile1-dev and libmpg123-dev, and build again";

std::unique_ptr<SoundFile> SoundFile::open(const std::string& /*path*/) { throw Error(kMissing); }
const FileKind& sound_kind() { throw Error(kMissing); }

}  // namespace cortado::data

#endif
