#include "framework/spec.hpp"

#include <algorithm>

#include "framework/spec/draft.hpp"
#include "framework/spec/schema.hpp"

namespace cortado::framework {
namespace {

std::string origin_of(const std::source_location& place) {
  return fmt::format("{}:{}", place.file_name(), place.line());
}

// A layer's own settings stand on no line but that of the call.
void set_origin(std::vector<Entry>& entries, const std::string& origin) {
  for (Entry& entry : entries) {
    entry.origin = origin;
    set_origin(entry.children, origin);
  }
}

std::string free_name(const Draft& draft, const proto::LayerParameter& layer,
                      const std::string& word) {
  // The numbers in use run from 2 up with hardly a gap, so a search need not try each.
  const auto name = [&](int64_t number) {
    return number == 1 ? word : fmt::format("{}_{}", word, number);
  };
  int64_t taken = 0, free = 1;
  while (draft.is_taken(name(free), layer)) taken = std::exchange(free, 2 * free);
  while (free - taken > 1) {
    const int64_t middle = (taken + free) / 2;
    (draft.is_taken(name(middle), layer) ? taken : free) = middle;
  }
  return name(free);
}

std::vector<Top> add_to(const std::shared_ptr<Draft>& draft, proto::LayerParameter layer,
                        const std::vector<Top>& bottoms, const std::string& origin) {
  const LayerSchema schema = within(origin, [&] { return schema_of(layer.type()); });
  layer.set_origin(origin);
  for (const Top& bottom : bottoms) {
    require(bottom.draft == draft, "{}: \"{}\" is a blob of another NetSpec", origin, bottom.name);
    if (const proto::LayerParameter* later = draft->overwriter(bottom.name, bottom.layer))
      fail("{}: layer \"{}\" has written over \"{}\"; give that layer a top of another name",
           origin, later->name(), bottom.name);
    layer.add_bottom(bottom.name);
  }
  if (layer.name().empty()) layer.set_name(free_name(*draft, layer, schema.word));
  const int count = layer.top().empty()
                        ? std::max(schema.top_count, layer.slice_param().slice_point_size() + 1)
                        : 0;
  for (int i = 0; i < count && schema.top_count > 0; ++i) {
    layer.add_top(!schema.tops.empty() ? free_name(*draft, layer, schema.tops[i])
                  : count == 1         ? layer.name()
                                       : fmt::format("{}.{}", layer.name(), i));
  }
  draft->add(layer);
  std::vector<Top> tops;
  for (const std::string& top : layer.top())
    tops.push_back(
        {top, draft->sizes_of(top).value_or(Dims()), draft, draft->config.layer_size() - 1});
  return tops;
}

Top first_of(const std::vector<Top>& tops) { return tops.empty() ? Top() : tops[0]; }

Top combine(const Term& a, char operation, const Term& b) {
  std::vector<Top> bottoms;
  const auto text = [&](const Term& term) {
    if (!term.blob) return fmt::format("({})", static_cast<float>(term.number));
    bottoms.push_back(*term.blob);
    return fmt::format("x{}", bottoms.size() - 1);
  };
  const std::string first = text(a);
  proto::LayerParameter layer;
  layer.set_type("Formula");
  layer.mutable_formula_param()->set_formula(fmt::format("{} {} {}", first, operation, text(b)));
  return first_of(
      add_to(bottoms.at(0).draft, layer, bottoms, origin_of(a.blob ? a.place : b.place)));
}

}  // namespace

Top operator+(const Term& a, const Term& b) { return combine(a, '+', b); }
Top operator-(const Term& a, const Term& b) { return combine(a, '-', b); }
Top operator*(const Term& a, const Term& b) { return combine(a, '*', b); }
Top operator/(const Term& a, const Term& b) { return combine(a, '/', b); }

NetSpec::NetSpec(const std::string& name) : draft_(std::make_shared<Draft>()) {
  if (!name.empty()) draft_->config.set_name(name);
}

std::vector<Top> NetSpec::add(const std::string& type, const std::vector<Top>& bottoms,
                              const std::string& settings, const std::string& origin) {
  within(origin, [&] { find_layer_type(type); });
  std::vector<Entry> entries = parse_entries(settings, origin);
  set_origin(entries, origin);
  return add_to(draft_, layer_from(type, entries), bottoms, origin);
}

Top NetSpec::layer(const std::string& type, const std::vector<Top>& bottoms,
                   const std::string& settings, Place place) {
  return first_of(add(type, bottoms, settings, origin_of(place)));
}

Top NetSpec::layer(const proto::LayerParameter& layer, const std::vector<Top>& bottoms,
                   Place place) {
  return first_of(add_to(draft_, layer, bottoms, origin_of(place)));
}

Top NetSpec::input(const std::string& name, const Dims& sizes, Place place) {
  proto::LayerParameter input;
  input.set_type("Input");
  input.set_name(name);
  input.mutable_input_param()->add_shape()->mutable_dim()->Add(sizes.begin(), sizes.end());
  return layer(input, {}, place);
}

Top NetSpec::operator[](const std::string& name) const {
  const std::optional<Dims> sizes = draft_->sizes_of(name);
  if (!sizes) fail("the net has no blob \"{}\"", name);
  return {name, *sizes, draft_, draft_->last_writer(name)};
}

const proto::NetParameter& NetSpec::config() const { return draft_->config; }

SolverConfig NetSpec::solver(const std::string& settings) const {
  return parse_solver(settings + "\nnet_param {\n" + prototxt() + "}");
}

}  // namespace cortado::framework
