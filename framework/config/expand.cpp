#include "framework/config/expand.hpp"

#include <charconv>
#include <filesystem>

#include "data/files.hpp"
#include "framework/log.hpp"
#include "framework/spelling.hpp"
#include "framework/zoo/shipped.hpp"

namespace cortado::framework {
namespace {

using Entries = std::vector<Entry>;
using Kind = Entry::Kind;

constexpr size_t kMaxFileBytes = size_t{64} << 20;
// Counts each entry and each character that expanding makes. It allows some 100,000 layers.
constexpr int64_t kMaxExpansion = int64_t{1} << 28;
constexpr int64_t kEntryCost = 128;

struct Variable {
  Entries values;  // several for a list
  bool used = false;
  bool moved = false;  // it was set by the user or is made from one that was, or from ${here}
};
using Scope = std::map<std::string, Variable>;

Entry text_entry(std::string text) { return {.kind = Kind::string, .value = std::move(text)}; }

std::string file_of(const Entry& entry) { return entry.origin.substr(0, entry.origin.rfind(':')); }

std::string folder_of(const Entry& entry) {
  const std::string folder = std::filesystem::path(file_of(entry)).parent_path();
  return folder.empty() ? "." : folder;
}

// The first top of the last layer that has one.
std::string last_top(const Entries& entries) {
  for (auto layer = entries.rbegin(); layer != entries.rend(); ++layer) {
    for (const Entry& field : layer->children) {
      if (field.name == "top") return field.value;
    }
  }
  return "";
}

// The entry as it would be written in a file that lies anywhere.
Entry without_here(Entry entry) {
  constexpr std::string_view kHere = "${here}";
  if (entry.kind == Kind::reference && entry.value == "here") {
    entry.kind = Kind::string;
    entry.value = kHere;
  }
  const std::string folder = folder_of(entry);
  for (size_t at = 0; (at = entry.value.find(kHere, at)) != std::string::npos; at += folder.size())
    entry.value.replace(at, kHere.size(), folder);
  for (Entry& child : entry.children) child = without_here(std::move(child));
  return entry;
}

class Expander {
 public:
  Expander(Overrides& overrides, const proto::NetRecipe& trained) : overrides_(overrides) {
    for (const auto& variable : trained.variable()) trained_[variable.name()] = variable;
  }

  Expansion run(const Entries& entries) {
    expand_file(entries, result_.entries, 0);
    for (const auto& [name, variable] : globals_) {
      Entries values = variable.values;
      for (Entry& value : values) value.name = name;
      proto::NetRecipe::Variable& kept = *result_.variables.add_variable();
      kept.set_name(name);
      kept.set_text(entries_text(values));
      if (overrides_.values.contains(name) || (trained_.contains(name) && trained_[name].given()))
        kept.set_given(true);
    }
    return std::move(result_);
  }

 private:
  struct Block {
    Entries defaults;
    Entries body;
  };

  void expand_file(const Entries& entries, Entries& out, int depth) {
    for (const Entry& entry : entries) {
      Scope none;
      if (entry.name != "import") result_.written.push_back(without_here(entry));
      if (entry.name == "variables" && entry.kind == Kind::message) {
        declare(entry);
      } else if (entry.name == "block" && entry.kind == Kind::message) {
        define(entry);
      } else if (entry.name == "import" && entry.kind == Kind::string) {
        spend(entry, depth, 1 << 16);
        const std::string path =
            (std::filesystem::path(folder_of(entry)) / entry.value).lexically_normal();
        const std::string text = within(entry.origin, [&] { return read_config_text(path); });
        expand_file(parse_entries(text, path), out, depth + 1);
      } else {
        expand(entry, none, out, depth);
      }
    }
  }

  // The first declaration of a name wins, so a file can preset what it then imports.
  void declare(const Entry& variables) {
    Scope none;
    std::set<std::string> fresh;
    for (const Entry& entry : variables.children) {
      if (globals_.contains(entry.name) && !fresh.contains(entry.name)) continue;
      overrides_.declared.insert(entry.name);
      fresh.insert(entry.name);
      Entries values;
      read_moved_ = false;
      expand(entry, none, values, 0);
      Variable& variable = globals_[entry.name];
      variable.moved |= read_moved_;
      variable.values.insert(variable.values.end(), values.begin(), values.end());
      const bool list_goes_on =
          &entry != &variables.children.back() && (&entry + 1)->name == entry.name;
      if (!list_goes_on) settle(entry.name, variable);
    }
  }

  // The user's value comes first, then the one from training. A default that has moved with
  // something else is newer than training's default.
  void settle(const std::string& name, Variable& variable) {
    if (const auto given = overrides_.values.find(name); given != overrides_.values.end()) {
      const std::string flag = "-set " + name;
      variable.values = variable.values.front().kind == Kind::string
                            ? Entries{text_entry(given->second)}
                            : parse_entries(name + ": " + given->second, flag);
      require(!variable.values.empty(), "{} needs a value", flag);
      variable.moved = true;
    } else if (trained_.contains(name) && (trained_[name].given() || !variable.moved)) {
      const std::string& text = trained_[name].text();
      if (text != entries_text(variable.values)) result_.from_training.push_back(text);
      variable.values = parse_entries(text, "the weights' variable " + name);
      require(!variable.values.empty(), "the weights' variable {} has no value", name);
    }
  }

  void define(const Entry& definition) {
    std::string name;
    Block block;
    for (const Entry& entry : definition.children) {
      if (entry.name == "name" && entry.kind == Kind::string) {
        name = entry.value;
      } else if (entry.name == "defaults" && entry.kind == Kind::message) {
        block.defaults.insert(block.defaults.end(), entry.children.begin(), entry.children.end());
      } else {
        require(entry.name == "layer" || entry.name == "use",
                "{}: a block holds a quoted name, defaults, layer and use, not \"{}\"",
                entry.origin, entry.name);
        block.body.push_back(entry);
      }
    }
    require(!name.empty(), "{}: this block needs a name", definition.origin);
    require(blocks_.emplace(name, block).second, "{}: there is already a block \"{}\"",
            definition.origin, name);
  }

  void expand(const Entry& entry, Scope& scope, Entries& out, int depth) {
    spend(entry, depth, kEntryCost + std::ssize(entry.value));
    if (entry.kind == Kind::reference) {
      for (const Entry& value : look_up(entry.value, entry, scope)) {
        spend_on_copy(value, entry);
        out.push_back({entry.name, entry.origin, value.kind, value.value, value.children});
      }
    } else if (entry.kind == Kind::message && entry.name == "use") {
      use(entry, scope, out, depth + 1);
    } else {
      Entry copy{entry.name, entry.origin, entry.kind,
                 entry.kind == Kind::string ? interpolate(entry, scope) : entry.value};
      copy.pieces = entry.pieces;
      for (const Entry& child : entry.children) expand(child, scope, copy.children, depth + 1);
      out.push_back(std::move(copy));
    }
  }

  void use(const Entry& call, Scope& scope, Entries& out, int depth) {
    const std::string name = setting(call, "block", "", scope, depth);
    const auto block = blocks_.find(name);
    if (block == blocks_.end()) {
      fail("{}: no block \"{}\" is defined above. {}", call.origin, name,
           suggest(name, keys_of(blocks_)));
    }
    const int repeat = count(call, "repeat", "1", scope, depth);
    const int64_t first_index = count(call, "first_index", "0", scope, depth);
    for (int i = 0; i < repeat; ++i) {
      spend(call, depth, 8 * kEntryCost);
      const Variable outer_index = scope["index"];
      const bool counts = repeat != 1 || outer_index.values.empty();
      if (counts) scope["index"].values = {{.value = std::to_string(first_index + i)}};
      Scope arguments;
      for (const Entry& entry : call.children) {
        const bool chained = entry.name == "input" && i > 0;
        if (chained || entry.name == "block" || entry.name == "repeat" ||
            entry.name == "first_index") {
          continue;
        }
        expand(entry, scope, arguments[entry.name].values, depth);
      }
      if (counts) scope["index"] = outer_index;
      instantiate(name, block->second, call, arguments, out, depth);
    }
  }

  void instantiate(const std::string& name, const Block& block, const Entry& call, Scope& arguments,
                   Entries& out, int depth) {
    const std::vector<std::string> given = keys_of(arguments);
    arguments.try_emplace("input", Variable{{text_entry(last_top(out))}});
    std::set<std::string> defaulted;
    for (const Entry& entry : block.defaults) {
      if (arguments.contains(entry.name) && !defaulted.contains(entry.name)) continue;
      defaulted.insert(entry.name);
      Entries values;
      expand(entry, arguments, values, depth);
      Entries& list = arguments[entry.name].values;
      list.insert(list.end(), values.begin(), values.end());
    }
    const size_t first = out.size();
    uses_.push_back(call.origin);
    for (const Entry& entry : block.body) expand(entry, arguments, out, depth);
    uses_.pop_back();
    for (size_t i = first; i < out.size() && uses_.empty(); ++i) {
      out[i].origin += " (used at " + call.origin + ")";
    }
    for (const std::string& argument : given) {
      if (arguments[argument].used) continue;
      std::vector<std::string> read;
      for (const auto& [known, variable] : arguments) {
        if (!variable.values.empty() && known != argument) read.push_back(known);
      }
      fail("{}: block \"{}\" has no argument \"{}\". {}", call.origin, name, argument,
           suggest(argument, read));
    }
  }

  std::string setting(const Entry& call, const std::string& name, const std::string& otherwise,
                      Scope& scope, int depth) {
    Entries values;
    for (const Entry& entry : call.children) {
      if (entry.name == name) expand(entry, scope, values, depth);
    }
    require(values.size() <= 1, "{}: {} is given twice; keep one", call.origin, name);
    return values.empty() ? otherwise : values[0].value;
  }

  int count(const Entry& call, const std::string& name, const std::string& otherwise, Scope& scope,
            int depth) {
    const std::string text = setting(call, name, otherwise, scope, depth);
    int number = -1;
    const char* end = text.data() + text.size();
    const bool whole = std::from_chars(text.data(), end, number).ptr == end;
    require(whole && number >= 0, "{}: {} takes a whole number from 0 up, not {}", call.origin,
            name, text);
    return number;
  }

  Entries look_up(const std::string& name, const Entry& user, Scope& scope) {
    std::vector<std::string> known;
    for (Scope* place : {&scope, &globals_}) {
      const auto found = place->find(name);
      if (found == place->end() || found->second.values.empty()) continue;
      found->second.used = true;
      read_moved_ |= found->second.moved;
      return found->second.values;
    }
    if (name == "here") {
      read_moved_ = true;
      return {text_entry(folder_of(user))};
    }
    for (const Scope* place : {&scope, &globals_}) {
      for (const auto& [other, variable] : *place) {
        if (!variable.values.empty()) known.push_back(other);
      }
    }
    fail("{}: \"{}\" has no value here. {}", user.origin, name,
         suggest(name, known,
                 uses_.empty() ? "Declare it above, in variables { }"
                               : "Give it in the use at " + uses_.back()));
  }

  std::string interpolate(const Entry& entry, Scope& scope) {
    const std::string& text = entry.value;
    // A plain Caffe file may hold "${...}" for a shell script to fill, or as part of a name.
    const bool plain = globals_.empty() && blocks_.empty();
    std::string result;
    for (size_t at = 0; at < text.size();) {
      const size_t open = text.find("${", at), close = text.find('}', open);
      if (close == std::string::npos) return result + text.substr(at);
      const std::string name = text.substr(open + 2, close - open - 2);
      if (plain && name != "here") {
        result += text.substr(at, close + 1 - at);
      } else {
        const Entries values = look_up(name, entry, scope);
        require(values.size() == 1 && values[0].kind != Kind::message,
                "{}: \"{}\" is a list or a message, which cannot be part of a string", entry.origin,
                name);
        spend(entry, 0, std::ssize(values[0].value));
        result += text.substr(at, open - at) + values[0].value;
      }
      at = close + 1;
    }
    return result;
  }

  void spend(const Entry& entry, int depth, int64_t cost) {
    require(depth <= kMaxConfigDepth,
            "{}: messages, blocks and imports are nested more than {} deep; does one use itself?",
            entry.origin, kMaxConfigDepth);
    spent_ += cost;
    require(spent_ <= kMaxExpansion, "{}: the config expands to more than {} fields", entry.origin,
            kMaxExpansion / kEntryCost);
  }

  void spend_on_copy(const Entry& value, const Entry& user, int depth = 0) {
    spend(user, depth, kEntryCost + std::ssize(value.value));
    for (const Entry& child : value.children) spend_on_copy(child, user, depth + 1);
  }

  Overrides& overrides_;
  std::map<std::string, proto::NetRecipe::Variable> trained_;
  Expansion result_;
  bool read_moved_ = false;  // since the declaration began
  Scope globals_;
  std::map<std::string, Block> blocks_;
  std::vector<std::string> uses_;  // the origins of the uses being expanded, outermost first
  int64_t spent_ = 0;
};

}  // namespace

void Overrides::require_all_used() const {
  for (const auto& [name, value] : values) {
    if (declared.contains(name)) continue;
    fail("-set {}: the config has no such variable. {}", name,
         suggest(name, {declared.begin(), declared.end()}));
  }
}

proto::NetRecipe Expansion::recipe(const std::vector<Entry>& net) const {
  proto::NetRecipe result = variables;
  result.set_text(entries_text(net));
  return result;
}

Expansion expand_config(const std::string& text, const std::string& file, Overrides& overrides,
                        const proto::NetRecipe& trained) {
  return Expander(overrides, trained).run(parse_entries(text, file));
}

std::string read_config_text(const std::string& file) {
  if (std::optional<std::string> text = shipped_text(file)) return std::move(*text);
  if (file.find_first_of("./") == std::string::npos && !data::path_exists(file)) {
    fail("cannot read {}: No such file or directory, and no shipped model has that name. {}", file,
         suggest(file, shipped_models(), "`cortado models` lists them"));
  }
  return data::read_text(file, kMaxFileBytes);
}

}  // namespace cortado::framework
