#include "framework/net/pairs.hpp"

#include <algorithm>

#include "cortado/require.hpp"
#include "data/feed/image_feed.hpp"
#include "framework/config/net_text.hpp"
#include "framework/net/recording/image_source.hpp"

namespace cortado::framework {
namespace {

// The settings that move a layer's samples or pixels at random, by their names.
using Draws = std::map<std::string, double>;

Draws without_zeros(Draws draws) {
  std::erase_if(draws, [](const auto& entry) { return entry.second == 0; });
  return draws;
}

class PairCheck {
 public:
  PairCheck(const NetCore& net, int a, int b) : net_(net), a_(a), b_(b) {}

  void run() const {
    const LayerState &a = net_.layers[a_], &b = net_.layers[b_];
    if (config(a_).source_param().unpaired() || config(b_).source_param().unpaired()) return;
    for (const auto& [one, other] : {std::pair(a_, &b), {b_, &a}}) {
      require(
          !net_.layers[one].shuffles_unasked || other->shuffles_unasked || other->shuffles_as_asked,
          "{}: it would be shuffled, but \"{}\" reads as many samples in order; give it "
          "shuffle: false if they are pairs, or else shuffle: true",
          place_of(config(one)), other->key);
    }
    if (a.stands_in || b.stands_in || (has_labels(a_) && has_labels(b_)) || !meet()) return;
    // Only these draw from one key.
    const bool same_dice = a.shuffles_unasked && b.shuffles_unasked &&
                           reads_images(config(a_)) == reads_images(config(b_));
    require_alike(order_of(a_), order_of(b_), same_dice, "order");
    // Two views of one source are meant to differ.
    if (is_picture(a_) && is_picture(b_) && source_of(config(a_)) != source_of(config(b_)))
      require_alike(geometry_of(a_), geometry_of(b_), same_dice, "crops and flips");
  }

 private:
  const proto::LayerParameter& config(int layer) const { return net_.config.layer(layer); }
  bool trains(int layer) const {
    return (config(layer).has_phase() ? config(layer).phase() : net_.config.state().phase()) ==
           proto::TRAIN;
  }

  // A layer whose own labels are read needs no other to tell it what its samples are.
  bool has_labels(int layer) const {
    return config(layer).top_size() > 1 &&
           std::ranges::any_of(net_.config.layer(), [&](const auto& reader) {
             return reader.type() != "Silence" &&
                    std::ranges::count(reader.bottom(), config(layer).top(1)) > 0;
           });
  }

  bool is_picture(int layer) const {
    return std::ranges::any_of(config(layer).top(), [&](const std::string& top) {
      const Dims& sizes = net_.first_sizes.at(top);
      return sizes.size() >= 3 && sizes.back() > 1 && sizes[sizes.size() - 2] > 1;
    });
  }

  // Whether some layer puts their samples side by side. Joining the two batches does not.
  bool meet() const {
    constexpr int kBoth = 3;
    std::map<std::string, int> sources;  // by blob: a bit for each of the two
    for (int i = 0; i < net_.config.layer_size(); ++i) {
      const proto::LayerParameter& layer = config(i);
      int all = (i == a_ ? 1 : 0) | (i == b_ ? 2 : 0);
      for (const std::string& bottom : layer.bottom()) all |= sources[bottom];
      const bool stacks = layer.type() == "Concat" && (layer.concat_param().axis() == 0 ||
                                                       layer.concat_param().concat_dim() == 0);
      if (all == kBoth && !stacks && !layer.top().empty()) return true;
      for (const std::string& top : layer.top()) {
        const bool one_number = product(net_.first_sizes.at(top)) == 1 && i != a_ && i != b_;
        sources[top] = all == kBoth || one_number ? 0 : all;
      }
    }
    return false;
  }

  Draws order_of(int layer) const {
    const proto::LayerParameter& c = config(layer);
    const LayerState& state = net_.layers[layer];
    return without_zeros({{"shuffle", state.shuffles_as_asked || state.shuffles_unasked ||
                                          c.hdf5_data_param().shuffle()},
                          {"rand_skip", c.image_data_param().rand_skip()},
                          {"balance", trains(layer) && c.source_param().balance()},
                          // Each skips other records, whatever its dice.
                          {"skip_damaged", c.transform_param().skip_damaged() ? layer + 1 : 0}});
  }

  Draws geometry_of(int layer) const {
    const proto::TransformationParameter& t = config(layer).transform_param();
    if (!trains(layer)) return without_zeros({{"mirror", t.mirror()}});
    const auto* feed = dynamic_cast<const data::ImageFeed*>(net_.layers[layer].feed.get());
    const bool whole = feed != nullptr && t.resize() == 0 &&
                       feed->first_sizes()[1] == t.crop_size() &&
                       feed->first_sizes()[2] == t.crop_size();
    return without_zeros({{"mirror", t.mirror()},
                          {"crop_size", whole ? 0 : t.crop_size()},
                          {"pad", t.pad()},
                          {"resize", t.resize()},
                          {"min_area", t.min_area()},
                          {"alternate_mirror", t.alternate_mirror()},
                          {"vertical_flip", t.vertical_flip()},
                          {"rotate", t.rotate()},
                          {"translate", t.translate()},
                          {"zoom", t.zoom()},
                          {"shear", t.shear()},
                          {"trivial_augment", t.trivial_augment() ? layer + 1 : 0},
                          {"rand_augment", t.rand_augment() > 0 ? layer + 1 : 0},
                          {"cutmix", t.cutmix() > 0 ? layer + 1 : 0}});
  }

  void require_alike(const Draws& a, const Draws& b, bool same_dice, const char* what) const {
    if (a == b && (same_dice || a.empty())) return;
    Draws all = a;
    all.insert(b.begin(), b.end());
    std::string names;
    for (const auto& [name, value] : all) {
      if (!same_dice || !a.contains(name) || !b.contains(name) || a.at(name) != b.at(name))
        names += (names.empty() ? "" : ", ") + name;
    }
    fail(
        "{}: its samples seem to belong to those of \"{}\", but the two would fall out of step: "
        "each draws its own {} ({}). Read both with one layer, from images/ beside masks/ or from "
        "a CSV; or turn that off; or if they are no pairs, add source_param {{ unpaired: true }}",
        place_of(config(b_)), net_.layers[a_].key, what, names);
  }

  const NetCore& net_;
  const int a_, b_;
};

}  // namespace

void require_pairs_kept(const NetCore& net) {
  for (int b = 0; b < net.config.layer_size(); ++b) {
    for (int a = 0; a < b && net.layers[b].feed; ++a) {
      const auto& feed = net.layers[a].feed;
      if (feed && feed->epoch_size() > 0 && feed->epoch_size() == net.layers[b].feed->epoch_size())
        PairCheck(net, a, b).run();
    }
  }
}

}  // namespace cortado::framework
