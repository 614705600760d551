// The parameter update: fields, checks and reference.
#include <algorithm>
#include <cmath>

#include "ops/optimizer/engines.hpp"
#include "plan/checks.hpp"
#include "plan/operation.hpp"
#include "runtime/build_config.hpp"

namespace cortado {
namespace {

// A line holds the segments as four lists.
void segment_fields(std::vector<UpdateSegment>& segments, Fields& f) {
  if (!f.visits_settings()) return;
  Dims offsets, counts;
  std::vector<float> rates, decays;
  for (const UpdateSegment& segment : segments) {
    offsets.push_back(segment.offset);
    counts.push_back(segment.count);
    rates.push_back(segment.rate_mult);
    decays.push_back(segment.decay_mult);
  }
  f.setting("offsets", offsets);
  f.setting("counts", counts);
  f.setting("rate_mults", rates);
  f.setting("decay_mults", decays);
  const size_t n = offsets.size();
  if (rates.empty()) rates.assign(n, 1);
  if (decays.empty()) decays.assign(n, 1);
  require(counts.size() == n && rates.size() == n && decays.size() == n,
          "offsets, counts, rate_mults and decay_mults must have one length");
  segments.resize(n);
  for (size_t i = 0; i < n; ++i) segments[i] = {offsets[i], counts[i], rates[i], decays[i]};
}

void fields(Update& p, Fields& f) {
  f.update("weights", p.weights);
  f.input("gradients", p.gradients);
  f.update("history", p.history);
  f.update("history2", p.history2);
  f.update("rounded", p.rounded);  // a skipped step and the gaps between segments keep their values
  f.input("rate", p.rate);
  f.input("step", p.step);
  f.input("gradient_scale", p.gradient_scale);
  f.input("skip", p.skip);
  f.setting("rule", p.rule,
            {"sgd", "nesterov", "adagrad", "rmsprop", "adadelta", "adam", "adamw", "lars", "lamb"});
  f.setting("momentum", p.momentum);
  f.setting("momentum2", p.momentum2);
  f.setting("delta", p.delta);
  f.setting("decay", p.decay);
  f.setting("l1", p.l1);
  f.setting("trust", p.trust);
  segment_fields(p.segments, f);
}

void validate_segments(std::vector<UpdateSegment> segments, int64_t length) {
  std::erase_if(segments, [](const UpdateSegment& segment) { return segment.count == 0; });
  std::ranges::sort(segments, {}, &UpdateSegment::offset);
  int64_t end = 0;
  for (const UpdateSegment& s : segments) {
    require(s.offset >= 0 && s.count > 0 && s.count <= length - s.offset,
            "the segment of {} elements at {} does not lie within the {} weights", s.count,
            s.offset, length);
    require(s.offset % 8 == 0, "a segment starts at {}, but must start at a multiple of 8",
            s.offset);
    require(s.offset >= end, "the segment at {} overlaps one that ends at {}", s.offset, end);
    end = s.offset + s.count;
  }
}

void validate(const Update& p) {
  const Dims sizes = {p.weights ? p.weights.count() : 0};
  const auto require_vector = [&](const char* name, const Tensor& tensor, DataType type) {
    require_tensor(name, tensor, type, sizes);
    require(tensor.is_packed(), "{} is {}, but must have no gaps", name, to_string(tensor));
  };
  require_vector("weights", p.weights, DataType::f32);
  require_vector("gradients", p.gradients, DataType::f32);
  require_vector("history", p.history, DataType::f32);
  if (p.history2 || optimizer::has_two_histories(p.rule)) {
    require_vector("history2", p.history2, DataType::f32);
  }
  if (p.rounded) {
    require_vector("rounded", p.rounded,
                   p.rounded.type == DataType::f16 ? DataType::f16 : DataType::bf16);
  }
  require_scalar("rate", p.rate, DataType::f32);
  if (p.step || optimizer::is_adam(p.rule)) require_scalar("step", p.step, DataType::i32);
  if (p.gradient_scale) require_scalar("gradient_scale", p.gradient_scale, DataType::f32);
  if (p.skip) require_scalar("skip", p.skip, DataType::i32);
  if (optimizer::is_adam(p.rule)) {
    require(p.momentum >= 0 && p.momentum < 1 && p.momentum2 >= 0 && p.momentum2 < 1,
            "momentum is {} and momentum2 is {}, but Adam needs both in [0, 1)", p.momentum,
            p.momentum2);
  }
  validate_segments(p.segments, sizes[0]);
}

double bytes(const Update& p) {
  const int each = (optimizer::has_two_histories(p.rule) ? 28 : 20) + (p.rounded ? 2 : 0);
  double total = 0;
  for (const UpdateSegment& segment : p.segments)
    total += static_cast<double>(segment.count) * each;
  return total;
}

double norm_of(const std::vector<double>& values, const UpdateSegment& segment) {
  double squares = 0;
  for (int64_t i = 0; i < segment.count; ++i) squares += std::pow(values[segment.offset + i], 2);
  return std::sqrt(squares);
}

// How far one weight falls at rate r, from its gradient with the decay included.
double step_of(const Update& p, double r, double t, double g, double& h, double& h2) {
  const double u = p.momentum;
  const double u2 = p.momentum2;
  const double before = h;
  switch (p.rule) {
    case UpdateRule::sgd:
    case UpdateRule::lars: return h = u * h + r * g;
    case UpdateRule::nesterov: h = u * h + r * g; return (1 + u) * h - u * before;
    case UpdateRule::adagrad: h += g * g; return r * g / (std::sqrt(h) + p.delta);
    case UpdateRule::rmsprop:
      h = u2 * h + (1 - u2) * g * g;
      return r * g / (std::sqrt(h) + p.delta);
    case UpdateRule::adadelta: {
      h = u * h + (1 - u) * g * g;
      const double q = g * std::sqrt((h2 + p.delta) / (h + p.delta));
      h2 = u * h2 + (1 - u) * q * q;
      return r * q;
    }
    case UpdateRule::adam:
    case UpdateRule::adamw:
    case UpdateRule::lamb: break;
  }
  h = u * h + (1 - u) * g;
  h2 = u2 * h2 + (1 - u2) * g * g;
  const double mean = h / (1 - std::pow(u, t));
  const double bias = std::sqrt(1 - std::pow(u2, t));
  return p.rule == UpdateRule::adam ? r * mean * bias / (std::sqrt(h2) + p.delta)
                                    : r * mean / (std::sqrt(h2) / bias + p.delta);
}

void reference(const Update& p, Values& values) {
  if (p.skip && values[p.skip][0] != 0) return;
  std::vector<double>& w = values[p.weights];
  const std::vector<double>& gradients = values[p.gradients];
  std::vector<double>& h = values[p.history];
  std::vector<double>& h2 = values[p.history2];
  std::vector<double>& rounded = values[p.rounded];
  const double scale = p.gradient_scale ? values[p.gradient_scale][0] : 1;
  const double t = p.step ? values[p.step][0] + 1 : 1;
  for (const UpdateSegment& segment : p.segments) {
    double r = values[p.rate][0] * segment.rate_mult;
    const double decay = static_cast<double>(p.decay) * segment.decay_mult;
    if (p.rule == UpdateRule::lars) {
      const double w_norm = norm_of(w, segment);
      const double g_norm = std::abs(scale) * norm_of(gradients, segment);
      if (decay != 0 && w_norm != 0 && g_norm != 0) {
        r *= p.trust * w_norm / (g_norm + decay * w_norm);
      }
    }
    std::vector<double> falls;
    for (int64_t i = segment.offset; i < segment.offset + segment.count; ++i) {
      const double penalty = decay * (p.l1 ? (w[i] > 0) - (w[i] < 0) : w[i]);
      const bool decoupled = optimizer::decouples_decay(p.rule);
      double unused = 0;
      falls.push_back(step_of(p, r, t, scale * gradients[i] + (decoupled ? 0 : penalty), h[i],
                              p.history2 ? h2[i] : unused) +
                      (decoupled ? r * penalty : 0));
    }
    // LAMB's step is as long as r times the weights.
    const double wanted = std::abs(r) * norm_of(w, segment),
                 length = norm_of(falls, {0, segment.count});
    const bool stretches = p.rule == UpdateRule::lamb && decay != 0 && wanted != 0 && length != 0;
    for (int64_t i = segment.offset; i < segment.offset + segment.count; ++i) {
      w[i] -= falls[i - segment.offset] * (stretches ? wanted / length : 1);
      if (p.rounded) rounded[i] = w[i];
    }
  }
}

}  // namespace

std::vector<optimizer::Chunk> optimizer::cut_into_chunks(const std::vector<UpdateSegment>& segments,
                                                         int32_t size) {
  std::vector<Chunk> chunks;
  for (size_t i = 0; i < segments.size(); ++i) {
    const UpdateSegment& s = segments[i];
    for (int64_t done = 0; done < s.count; done += size) {
      const auto count = static_cast<int32_t>(std::min<int64_t>(size, s.count - done));
      chunks.push_back(
          {s.offset + done, count, static_cast<int32_t>(i), s.rate_mult, s.decay_mult});
    }
  }
  return chunks;
}

const Operation& Update::operation() {
  static const Operation op =
      define<Update>({.name = "update",
                      .fields = fields,
                      .validate = validate,
                      .bytes = bytes,
                      .reference = reference,
                      .engines = {
                          {"cpu", DeviceKind::cpu, optimizer::cpu_update},
#if CORTADO_WITH_CUDA
                          {"vector", DeviceKind::cuda, optimizer::vector_update},
#endif
                      }});
  return op;
}

}  // namespace cortado
