#include "framework/spec/schema.hpp"

#include <algorithm>
#include <cctype>

#include "framework/config/unread.hpp"
#include "framework/net/recording/recorder.hpp"
#include "framework/spelling.hpp"

namespace cortado::framework {
namespace {

// A capital starts a word if a small letter follows it, but "PReLU" is one word.
std::string snake_case(const std::string& type) {
  const auto letter = [&](size_t i) { return static_cast<unsigned char>(type[i]); };
  std::string word;
  for (size_t i = 0; i < type.size(); ++i) {
    if (i > 1 && std::isupper(letter(i)) != 0 && std::islower(letter(i + 1)) != 0) word += '_';
    word += static_cast<char>(std::tolower(letter(i)));
  }
  return word;
}

// Caffe keeps these beside `source` for old nets alone.
bool has_moved(const std::string& message, const std::string& field) {
  return (message == "data_param" || message == "image_data_param") &&
         (field == "scale" || field == "mean_file" || field == "crop_size" || field == "mirror");
}

Entry& child_of(std::vector<Entry>& entries, const std::string& name, const std::string& origin) {
  const auto found = std::ranges::find(entries, name, &Entry::name);
  return found != entries.end() ? *found
                                : entries.emplace_back(Entry{name, origin, Entry::Kind::message});
}

// Code has no bare words, so it names an enum's value in a string.
void unquote_enums(std::vector<Entry>& entries, const google::protobuf::Descriptor& message) {
  for (Entry& entry : entries) {
    const google::protobuf::FieldDescriptor* field = message.FindFieldByName(entry.name);
    if (field != nullptr && field->message_type() != nullptr)
      unquote_enums(entry.children, *field->message_type());
    if (field != nullptr && field->enum_type() != nullptr && entry.kind == Entry::Kind::string)
      entry.kind = Entry::Kind::word;
  }
}

}  // namespace

LayerSchema schema_of(const std::string& type) {
  const LayerTraits& traits = find_layer_type(type).traits;
  const auto& layer = *proto::LayerParameter::descriptor();
  LayerSchema schema{.word = snake_case(type), .top_count = traits.tops.least};
  const auto add = [&](const google::protobuf::FieldDescriptor* field, const std::string& message) {
    const auto same = [&](const LayerField& other) { return other.field->name() == field->name(); };
    if (std::ranges::none_of(schema.fields, same)) schema.fields.push_back({field, message});
  };
  for (const std::string& message : messages_of(type)) {
    const auto& settings = *layer.FindFieldByName(message)->message_type();
    for (int i = 0; i < settings.field_count(); ++i) {
      const std::string name(settings.field(i)->name());
      if (!has_moved(message, name) && name != "trained") add(settings.field(i), message);
      // A layer that reads batches gives samples and their labels.
      if (name == "batch_size") schema.tops = {"data", "label"};
    }
  }
  for (const char* name :
       {"name", "top", "loss_weight", "param", "propagate_down", "include", "exclude", "setting"})
    add(layer.FindFieldByName(name), "");
  if (traits.bottoms.least == 1 && traits.bottoms.most == 1 && traits.tops.most == Count::kMany)
    schema.top_count = 2;
  if (!schema.tops.empty()) schema.top_count = 2;
  return schema;
}

proto::LayerParameter layer_from(const std::string& type, const std::vector<Entry>& settings) {
  const LayerSchema schema = schema_of(type);
  std::vector<std::string> known = {"phase"};
  for (const LayerField& field : schema.fields) known.emplace_back(field.field->name());
  std::vector<Entry> entries;
  for (const Entry& entry : settings) {
    const auto found = std::ranges::find(known, entry.name);
    if (found == known.begin()) {
      entries.push_back({"include", entry.origin, Entry::Kind::message, "", {entry}});
    } else if (found == known.end()) {
      if (proto::LayerParameter::descriptor()->FindFieldByName(entry.name) == nullptr)
        fail("{}: {} has no setting \"{}\". {}", entry.origin, type, entry.name,
             suggest(entry.name, known));
      entries.push_back(entry);
    } else {
      const auto& field = *schema.fields[found - known.begin() - 1].field;
      if (!field.is_repeated() && std::ranges::count(settings, entry.name, &Entry::name) > 1)
        fail("{}: {} takes one {}{}", entry.origin, type, entry.name,
             type == "Pooling" ? "; give two sides as in kernel_h and kernel_w" : "");
      const std::string& message = schema.fields[found - known.begin() - 1].message;
      (message.empty() ? entries : child_of(entries, message, entry.origin).children)
          .push_back(entry);
    }
  }
  // Caffe's default, zeros, keeps a net from learning.
  for (const LayerField& field : schema.fields) {
    if (field.field->name() != "weight_filler" || type == "Im2col") continue;
    Entry& filler =
        child_of(child_of(entries, field.message, type).children, "weight_filler", type);
    if (filler.kind == Entry::Kind::message && filler.children.empty())
      filler.children.push_back({"type", type, Entry::Kind::string,
                                 field.message == "convolution_param" ? "msra" : "xavier"});
    const auto has = [&](const char* name) {
      return std::ranges::count(filler.children, name, &Entry::name) > 0;
    };
    if (filler.kind == Entry::Kind::message && !has("type") && !has("value"))
      fail("{}: weight_filler has no type, which would give zeros; name one, such as gaussian",
           filler.origin);
  }
  proto::LayerParameter layer;
  unquote_enums(entries, *layer.GetDescriptor());
  fill_message(entries, layer);
  layer.set_type(type);
  return layer;
}

}  // namespace cortado::framework
