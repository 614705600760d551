// Layers that read text and sound.
#include "data/feed/sequences.hpp"
#include "framework/net/recording/data_layer.hpp"

namespace cortado::framework {
namespace {

// The tops are the feed's fields. A net that is only being timed gets zeros if its data is missing.
void read(Forward& f, const std::string& source, const std::vector<Dims>& sizes,
          const std::function<std::shared_ptr<data::Feed>()>& open) {
  require(!source.empty(), "give it a source");
  require(!f.config().has_transform_param(), "{} takes no transform_param; remove it",
          f.config().type());
  DataLayer layer(f);
  const std::vector<Tensor> fields = layer.feed([&] {
    if (!layer.stands_in_for(source, /*sized=*/true, open)) return open();
    if (layer.state().missing.empty()) f.warn(source + " is missing, so zeros stand in for it");
    return zeros_feed(sizes);
  });
  for (int i = 0; i < f.tops(); ++i) f.set_top(i, fields[i]);
}

void text_data(Forward& f) {
  const proto::TextDataParameter& s = f.config().text_data_param();
  const Dims sizes = {s.batch_size(), s.length()};
  read(f, s.source(), {sizes, sizes}, [&] {
    return data::text_feed(s.source(), {s.batch_size(), s.length(), s.held_out(), f.training()});
  });
}

void audio_data(Forward& f) {
  const proto::AudioDataParameter& s = f.config().audio_data_param();
  read(f, s.source(), {{s.batch_size(), 1, s.samples()}, {s.batch_size()}}, [&] {
    data::LabelledFiles sounds = data::find_sounds(s.source());
    const bool shuffle = DataLayer(f).shuffles(s, /*by_class=*/true, std::ssize(sounds.files));
    return data::sound_feed(std::move(sounds),
                            {s.batch_size(), s.samples(), s.sample_rate(), shuffle, f.training()});
  });
}

const LayerType kTextData("TextData", text_data, {.bottoms = {0}, .tops = {1, 2}});
const LayerType kAudioData("AudioData", audio_data, {.bottoms = {0}, .tops = {1, 2}});

}  // namespace
}  // namespace cortado::framework
