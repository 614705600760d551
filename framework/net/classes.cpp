#include "framework/net/classes.hpp"

#include <algorithm>
#include <numeric>

#include "data/unicode.hpp"
#include "framework/config/net_text.hpp"
#include "framework/log.hpp"
#include "framework/spelling.hpp"

namespace cortado::framework {
namespace {

using Names = std::vector<std::string>;
using Labels = std::map<std::string, int>;  // by name

constexpr const char* kDeclare =
    "list all classes in the order of their labels as class_name entries at the top of the net";

// Empty names are left out.
template <class List>
Labels labels_of(const List& names) {
  Labels labels;
  int label = 0;
  for (const std::string& name : names) {
    if (!name.empty()) labels.try_emplace(data::to_nfc(name), label);
    ++label;
  }
  return labels;
}

// The names, or failing those the folders that the training files came from.
Labels labels_of(const proto::Classes& classes) {
  return labels_of(classes.name().empty() ? classes.folder() : classes.name());
}

// Empty unless all names are distinct whole numbers.
std::vector<int> numbers_of(const Names& names) {
  constexpr size_t kMostDigits = 9;
  std::vector<int> numbers;
  for (const std::string& name : names) {
    if (name.empty() || name.size() > kMostDigits ||
        name.find_first_not_of("0123456789") != std::string::npos) {
      return {};
    }
    numbers.push_back(std::stoi(name));
  }
  return std::set(numbers.begin(), numbers.end()).size() == numbers.size() ? numbers
                                                                           : std::vector<int>();
}

// The labels of a source's classes if nothing else is known. Numbered classes keep their numbers
// where the net has scores for them, and else their order.
std::vector<int> own_labels(const Names& names, int64_t scored) {
  std::vector<int> labels(names.size()), numbers = numbers_of(names);
  std::iota(labels.begin(), labels.end(), 0);
  if (numbers.empty()) return labels;
  if (std::ranges::max(numbers) < scored) return numbers;
  std::vector<int> sorted = numbers;
  std::ranges::sort(sorted);
  for (int& number : numbers)
    number = static_cast<int>(std::ranges::lower_bound(sorted, number) - sorted.begin());
  return numbers;
}

// The first name that has one label in `a` and another in `b`.
std::optional<std::string> first_moved(const Labels& a, const Labels& b) {
  for (const auto& [name, label] : a) {
    if (b.contains(name) && b.at(name) != label) return name;
  }
  return std::nullopt;
}

// Lines up one net's sources, one after another.
class LineUp {
 public:
  // With no `origin`, the net is yet to be trained.
  LineUp(NetCore& net, const proto::Classes& trained, std::string origin)
      : net_(net), origin_(std::move(origin)), declared_(labels_of(net.config.class_name())) {
    net.classes = trained;
    net.label_fault.clear();
    if (trained.name().empty()) {
      *net.classes.mutable_name() = net.config.class_name();
      trained_folders_ = labels_of(trained.folder());
    } else if (!declared_.empty() && declared_ != labels_of(trained)) {
      log_warning(fmt::format("{}: the class names of {} hold, in place of its class_name entries",
                              net.config.origin(), origin_));
    }
    for (int i = 0; i < net.config.layer_size(); ++i) {
      const LayerState& layer = net.layers[i];
      if (!layer.feed || layer.stands_in || net.data.images) continue;
      try {
        within(place_of(net.config.layer(i)), [&] { add(i); });
      } catch (const Error& error) {
        if (net.label_fault.empty()) net.label_fault = error.what();
      }
    }
  }

 private:
  void add(int index) {
    LayerState& layer = net_.layers[index];
    const data::Classes own = layer.feed->classes();
    const data::Task task = layer.feed->task();
    if (task != data::Task::classes && first_) net_.classes.set_task(to_proto(task));
    if (own.names.empty() && layer.classes_scored == 0) return;
    if (task == data::Task::tags || task == data::Task::numbers) {
      add_targets(own.names, task == data::Task::tags ? "tags" : "numbers to regress",
                  layer.classes_scored);
    } else if (own.names.empty()) {
      add_numbered(own.folders, layer.classes_scored);
    } else {
      net_.stop_feeding(layer);
      layer.feed->set_labels(task == data::Task::masks ? mask_labels(index, own.names)
                                                       : labels_for(index, own.names));
    }
    first_ = false;
  }

  // The source was opened with the net's targets in their order, where those were known.
  void add_targets(const Names& names, const char* kind, int64_t scored) {
    require(scored == 0,
            "its labels are {}, but a layer reads them as classes; correct the data, or set `task` "
            "in source_param",
            kind);
    if (!first_) return;
    if (net_.classes.name().empty()) net_.classes.mutable_name()->Add(names.begin(), names.end());
    require(labels_of(net_.classes) == labels_of(names),
            "its {} are {}, but those of {} are {}; {}", kind, join(names, 8),
            origin_.empty() ? "the net" : origin_, join(named_classes(net_.classes), 8), kDeclare);
  }

  // Where only the net names the classes, the masks' values are their labels.
  std::vector<int> mask_labels(int index, const Names& names) {
    const Names known = named_classes(net_.classes);
    std::vector<int> values = numbers_of(names);
    if (values.empty() || known.empty() || !numbers_of(known).empty())
      return labels_for(index, names);
    for (int& value : values) {
      if (value == UINT8_MAX && known.size() == 2 && values.size() <= 2 &&
          values[0] % UINT8_MAX == 0)
        value = 1;
      require(value < net_.classes.name_size(),
              "its masks hold the unknown value {}, but the net names only {} classes; correct one "
              "of them, or give each value a name in classes.txt",
              value, net_.classes.name_size());
    }
    return values;
  }

  void add_numbered(const std::map<int, std::string>& folders, int64_t scored) {
    proto::Classes& classes = net_.classes;
    const Labels known = labels_of(classes);
    Labels shown;
    for (const auto& [label, folder] : folders) shown[data::to_nfc(folder)] = label;
    if (known.empty() && origin_.empty() && first_) {
      classes.set_numbered(true);
      for (const auto& [folder, label] : shown) {
        if (label < 0 || label >= scored) continue;
        while (classes.folder_size() <= label) classes.add_folder();
        classes.set_folder(label, folder);
      }
    }
    // Folders show what a source's numbers mean. Without them, class_name entries say it.
    const bool has_evidence =
        std::ranges::any_of(shown, [&](const auto& entry) { return known.contains(entry.first); });
    const Labels& meant = has_evidence ? shown : declared_;
    if (const auto name = first_moved(meant, known)) {
      fail("{} the label {} to \"{}\", but {} has {} for it; renumber the data{}",
           has_evidence ? "its paths give" : "the class_name entries give", meant.at(*name), *name,
           origin_.empty() ? "the net" : origin_, known.at(*name),
           has_evidence ? ", or label it with names" : " and correct them");
    }
    if (has_evidence || !declared_.empty()) return;
    const Names names = named_classes(classes);
    const std::vector<int> numbers = numbers_of(names);
    for (size_t i = 0; i < numbers.size(); ++i) {
      require(
          known.at(names[i]) == numbers[i],
          "its labels are numbers, and so are the classes' names, but the class \"{}\" has the "
          "label {}. If the data holds labels, {}; if it holds names, read it from class folders",
          names[i], known.at(names[i]), kDeclare);
    }
  }

  std::vector<int> labels_for(int index, const Names& names) {
    const int64_t scored = net_.layers[index].classes_scored, count = std::ssize(names);
    const Labels known = labels_of(net_.classes);
    if (const auto name = first_moved(declared_, trained_folders_)) {
      fail("the class_name entries give the label {} to \"{}\", but {} has {} for it; correct them",
           declared_.at(*name), *name, origin_, trained_folders_.at(*name));
    }
    const auto unknown =
        std::ranges::find_if(names, [&](const std::string& name) { return !known.contains(name); });
    if (unknown == names.end()) {
      std::vector<int> labels;
      for (const std::string& name : names) labels.push_back(known.at(name));
      return labels;
    }
    // A second source may be for another task, with classes of its own.
    const bool apart = !first_ && std::ranges::none_of(names, [&](const std::string& name) {
      return known.contains(name);
    });
    require(
        net_.classes.name().empty() || (apart && declared_.empty()),
        "\"{}\" is not one of the {} classes that the net is trained on; rename or remove it. {}",
        *unknown, known.size(),
        suggest(*unknown, keys_of(known), "They are " + join(keys_of(known), 8)));

    std::vector<int> labels = own_labels(names, scored);
    const bool by_number = labels == numbers_of(names);
    if (net_.classes.numbered() && first_) {
      require(by_number && scored > 0,
              "its classes have names, such as \"{}\", but the data of {} only numbered them; {}",
              *unknown, origin_, kDeclare);
      return labels;
    }
    require(scored == 0 || count <= scored,
            "it has {} classes, but the net scores {}; correct the data, or the number of classes",
            count, scored);
    if (!origin_.empty()) {
      require(scored == 0 || count == scored || by_number,
              "it has {} classes, but the net scores {}, and {} does not name them, so nothing "
              "tells which are missing; {}",
              count, scored, origin_, kDeclare);
      require(count < scored || std::ranges::is_sorted(labels),
              "its classes are named by numbers, and {} does not tell whether they were ordered "
              "by value or as text, where 10 comes before 2; {}",
              origin_, kDeclare);
    } else if (count < scored && net_.config.state().phase() == proto::TRAIN) {
      net_.warn(index, fmt::format("it has {} classes, but the net scores {}", count, scored));
    }
    if (!first_) return labels;
    for (int64_t i = 0; i < count; ++i) {
      while (net_.classes.name_size() <= labels[i]) net_.classes.add_name();
      net_.classes.set_name(labels[i], names[i]);
    }
    return labels;
  }

  NetCore& net_;
  const std::string origin_;
  const Labels declared_;
  Labels trained_folders_;
  bool first_ = true;  // no source has given labels yet
};

}  // namespace

void line_up_classes(NetCore& net) { LineUp(net, {}, ""); }

void line_up_classes(NetCore& net, const proto::Classes& trained, const std::string& origin) {
  LineUp(net, trained, origin);
}

bool keeps_classes(NetCore& net, const proto::Classes& trained, const std::string& origin) {
  const Labels before = labels_of(trained), now = labels_of(net.classes);
  if (before.empty() || now.empty() || before == now) return true;
  const bool among =
      std::ranges::all_of(now, [&](const auto& entry) { return before.contains(entry.first); });
  if (!among || trained.task() != net.classes.task()) return false;
  if (!first_moved(now, before)) return true;
  const auto has_room = [&](const LayerState& layer) {
    return layer.classes_scored >= std::max(trained.name_size(), trained.folder_size());
  };
  if (net.classes.numbered() || !net.config.class_name().empty() ||
      std::ranges::none_of(net.layers, has_room)) {
    return false;
  }
  proto::Classes named;
  *named.mutable_name() = trained.name().empty() ? trained.folder() : trained.name();
  line_up_classes(net, named, origin);
  return true;
}

bool scores_classes(const proto::LayerParameter& layer) {
  static const std::set<std::string> types = {"SoftmaxWithLoss", "Accuracy",
                                              "HingeLoss",       "DiceLoss",
                                              "InfogainLoss",    "MultinomialLogisticLoss"};
  return types.contains(layer.type()) && layer.bottom_size() >= 2;
}

proto::SourceParameter::Task to_proto(data::Task task) {
  return static_cast<proto::SourceParameter::Task>(task);
}

data::Task from_proto(proto::SourceParameter::Task task) { return static_cast<data::Task>(task); }

std::string task_name(data::Task task) {
  return data::to_lower_ascii(proto::SourceParameter::Task_Name(to_proto(task)));
}

std::string class_name(const proto::Classes& classes, int64_t label) {
  const bool named = label < classes.name_size() && !classes.name(static_cast<int>(label)).empty();
  return named ? classes.name(static_cast<int>(label)) : std::to_string(label);
}

std::vector<std::string> named_classes(const proto::Classes& classes) {
  std::vector<std::string> names(classes.name().begin(), classes.name().end());
  std::erase(names, "");
  return names;
}

}  // namespace cortado::framework
