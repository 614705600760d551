// Builds a net in code. Each layer is checked as it is added, and its tops know their sizes:
//
//   NetSpec n;
//   const Top x = n.input("x", {8, 64, 32, 32});
//   Top y = n.layer("Convolution", {x}, "num_output: 64 kernel_size: 3 pad: 1");
//   y = n.layer("ReLU", {y + x});
//   Net net(select_layers(n.config(), proto::TRAIN), std::make_shared<Runtime>());
#pragma once

#include <memory>
#include <optional>
#include <source_location>
#include <string>
#include <vector>

#include "cortado/tensor.hpp"
#include "framework/config/solver_config.hpp"

namespace cortado::framework {

class Draft;

// A top of a layer in a NetSpec.
struct Top {
  std::string name;
  Dims sizes;  // in TRAIN, if that phase has it
  std::shared_ptr<Draft> draft;
  int layer = 0;  // the number of the one that wrote it
};

// A blob or a number in arithmetic. It remembers the line that it was written on.
struct Term {
  // NOLINTBEGIN(google-explicit-constructor)
  Term(const Top& blob, std::source_location place = std::source_location::current())
      : blob(blob), place(place) {}
  Term(double number) : number(number) {}
  // NOLINTEND(google-explicit-constructor)

  std::optional<Top> blob;
  double number = 0;
  std::source_location place;
};

// Each adds a Formula layer.
Top operator+(const Term& a, const Term& b);
Top operator-(const Term& a, const Term& b);
Top operator*(const Term& a, const Term& b);
Top operator/(const Term& a, const Term& b);

class NetSpec {
 public:
  using Place = std::source_location;

  explicit NetSpec(const std::string& name = "");

  // `settings` is prototxt. A field of the type's own messages needs no `_param { }` round it, and
  // `phase: TEST` stands for that include rule. A layer is named after its type, and its top after
  // it, unless they say otherwise; weights get a random filler unless they name one.
  //
  // A layer that is wrong throws, and leaves the net as it was. Returns the first top.
  Top layer(const std::string& type, const std::vector<Top>& bottoms,
            const std::string& settings = "", Place place = Place::current());
  // The same from a message, for settings that the compiler checks.
  Top layer(const proto::LayerParameter& layer, const std::vector<Top>& bottoms,
            Place place = Place::current());
  // The same with all tops, for a caller that tells its own "file:line".
  std::vector<Top> add(const std::string& type, const std::vector<Top>& bottoms,
                       const std::string& settings, const std::string& origin);
  Top input(const std::string& name, const Dims& sizes, Place place = Place::current());

  // The last top of this name.
  Top operator[](const std::string& name) const;

  // With the layers of both phases.
  const proto::NetParameter& config() const;
  std::string prototxt() const { return net_text(config()); }
  // `settings` are a solver's fields, as prototxt.
  SolverConfig solver(const std::string& settings) const;

 private:
  std::shared_ptr<Draft> draft_;
};

}  // namespace cortado::framework
