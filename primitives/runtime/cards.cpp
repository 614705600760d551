#include "runtime/cards.hpp"

#include <algorithm>
#include <functional>
#include <map>
#include <mutex>

#include "cortado/require.hpp"
#include "runtime/build_config.hpp"

namespace cortado {
namespace {

// NVIDIA's published figures.
struct Card {
  const char* key;
  const char* name;
  int architecture;
  int processors;
  size_t shared_kib;
  size_t cache_mib;
  size_t memory_mib;
  double boost_megahertz;
  double gigabytes_per_second;
};

constexpr Card kCards[] = {{"t4", "T4", 75, 40, 64, 4, 15000, 1590, 320},
                           {"a100", "A100", 80, 108, 163, 40, 81000, 1410, 2039},
                           {"l4", "L4", 89, 58, 99, 48, 22500, 2040, 300},
                           {"rtx4090", "GeForce RTX 4090", 89, 128, 99, 72, 24000, 2520, 1008},
                           {"h100", "H100", 90, 132, 227, 50, 81000, 1980, 3352},
                           {"h200", "H200", 90, 132, 227, 60, 143000, 1980, 4800},
                           {"b200", "B200", 100, 148, 227, 126, 183000, 1980, 7700},
                           {"rtx5090", "GeForce RTX 5090", 120, 170, 99, 96, 32000, 2407, 1792}};

std::string card_keys(const std::function<bool(const Card&)>& wanted) {
  std::string keys;
  for (const Card& card : kCards) {
    if (wanted(card)) keys += (keys.empty() ? "" : ", ") + std::string(card.key);
  }
  return keys;
}

const Card& find_card(const std::string& key) {
  const Card* card = std::ranges::find(kCards, key, &Card::key);
  require(card != std::end(kCards), "no card is called '{}'; choose from {}", key,
          card_keys([](const Card& /*card*/) { return true; }));
  return *card;
}

bool name_holds(const Device& device, const char* word) {
  return device.name.find(word) != std::string::npos;
}

// Dense 16-bit operations with FP32 sums that one multiprocessor does in a cycle, in the
// instructions that our kernels use. A B200's published rate is four times this, and needs tcgen05.
double tensor_flops_per_cycle(const Device& card) {
  if (card.architecture == 90) return 4096;
  if (card.architecture == 80 || card.architecture / 10 == 10) return 2048;
  return name_holds(card, "GeForce") ? 512 : 1024;
}

// Hopper's own instructions are in no later card.
bool can_stand_in(const Device& gpu, const Card& card) {
  return (card.architecture == 90 ? gpu.architecture == 90
                                  : gpu.architecture >= card.architecture) &&
         gpu.shared_bytes >= card.shared_kib << 10;
}

// What each limited GPU was, by its new name.
class Limits {
 public:
  static Limits& all() {
    static auto* limits = new Limits;
    return *limits;
  }
  Device impose(const Device& gpu, int architecture, size_t shared_bytes, const std::string& note) {
    Device limited = gpu;
    limited.name += note;
    limited.architecture = architecture;
    limited.code_architecture = std::min(gpu.code_architecture, architecture);
    limited.shared_bytes = shared_bytes;
    const Device original = lift(gpu);
    const std::lock_guard lock(mutex_);
    originals_[limited.name] = original;
    return limited;
  }
  Device lift(const Device& device) {
    const std::lock_guard lock(mutex_);
    const auto found = originals_.find(device.name);
    Device original = found == originals_.end() ? device : found->second;
    original.index = device.index;
    return original;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, Device> originals_;
};

}  // namespace

// The shares of the peak rates are what an H100 sustains in a copy and in cuBLAS's products.
void set_rates(Device& card, double hertz, double peak_bytes_per_second) {
  const double cycles = hertz * card.processors;
  card.bytes_per_second = 0.895 * peak_bytes_per_second;
  card.fp32_flops = 0.8 * cycles * (card.architecture <= 80 ? 128 : 256);
  card.tensor_flops = 0.735 * cycles * tensor_flops_per_cycle(card);
}

Device Device::described(const std::string& card) {
  const Card& known = find_card(card);
  constexpr bool kLacksHopper = CORTADO_WITH_CUDA != 0 && CORTADO_WITH_HOPPER == 0;
  require(known.architecture != 90 || !kLacksHopper,
          "this build has none of the {}'s own engines; add 90a-real to "
          "CORTADO_CUDA_ARCHITECTURES, as tests/run does, and build again",
          card);
  Device device{
      .kind = DeviceKind::cuda,
      .index = -1,
      .name = std::string("NVIDIA ") + known.name,
      .architecture = known.architecture,
      .processors = known.processors,
      .shared_bytes = known.shared_kib << 10,
      .cache_bytes = known.cache_mib << 20,
      .memory_bytes = known.memory_mib << 20,
      // As in the default build.
      .code_architecture = known.architecture == 90 ? 90 : std::min(known.architecture, 80)};
  set_rates(device, known.boost_megahertz * 1e6, known.gigabytes_per_second * 1e9);
  return device;
}

Device limited_to_card(const Device& gpu, const std::string& card) {
  const Card& known = find_card(card);
  require(can_stand_in(gpu, known),
          "the {} (sm_{}, {} KiB of shared memory) cannot stand in for the {} (sm_{}, {} KiB); "
          "choose from {}",
          gpu.name, gpu.architecture, gpu.shared_bytes >> 10, known.name, known.architecture,
          known.shared_kib, card_keys([&](const Card& other) { return can_stand_in(gpu, other); }));
  return Limits::all().impose(gpu, known.architecture, known.shared_kib << 10,
                              fmt::format(" as {}", known.name));
}

Device limited_to_ptx(const Device& gpu) {
  const int architecture = gpu.code_architecture == 90 ? 89 : gpu.code_architecture;
  return Limits::all().impose(gpu, architecture, gpu.shared_bytes, " from PTX");
}

Device unlimited(const Device& device) { return Limits::all().lift(device); }

bool is_limited(const Device& device) { return unlimited(device).name != device.name; }

bool costs_are_fitted(const Device& device) {
  return (name_holds(device, "H100") || name_holds(device, "H200")) && !is_limited(device);
}

}  // namespace cortado
