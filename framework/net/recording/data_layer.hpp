// What a layer that reads data can do, beyond what any layer can.
#pragma once

#include "framework/layer.hpp"
#include "framework/net/core.hpp"

namespace cortado::framework {

class DataLayer : public Forward {
 public:
  explicit DataLayer(const Forward& layer) : Forward(layer) {}

  const DataOptions& options() const;
  LayerState& state() const;
  const proto::NetParameter& net() const;
  RunContext& context() const;

  // The fields of the layer's feed, which the net fills before each pass. `open` is called once.
  std::vector<Tensor> feed(const std::function<std::shared_ptr<data::Feed>()>& open,
                           int prefetch = 4);

  // Whether to make up samples in place of `source`, because it is missing and the net allows
  // that. `open` must then throw why; `sized` says that the size of the samples is known.
  bool stands_in_for(const std::string& source, bool sized, const std::function<void()>& open);
  // Whether to shuffle. If the config does not say, data that lies class by class is, in TRAIN,
  // so that each batch mixes the classes. One that holds all `size` samples does so already.
  template <class Settings>
  bool shuffles(const Settings& settings, bool by_class, int64_t size = 0) const {
    state().shuffles_as_asked = settings.shuffle() && !options().images;
    state().shuffles_unasked =
        !settings.has_shuffle() && by_class && training() && size != settings.batch_size();
    return state().shuffles_as_asked || state().shuffles_unasked;
  }
};

// Gives zeros, or throws `refusal` if that is not empty.
std::shared_ptr<data::Feed> zeros_feed(const std::vector<Dims>& sizes, std::string refusal = "");

}  // namespace cortado::framework
