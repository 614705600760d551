#include "data/sets/parts.hpp"

#include <algorithm>
#include <filesystem>

#include "cortado/require.hpp"
#include "data/formats/image_files.hpp"
#include "data/formats/masks.hpp"
#include "data/outputs.hpp"
#include "data/unicode.hpp"
#include "data/warnings.hpp"

namespace cortado::data {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

struct Contents {
  std::vector<std::string> lists, folders;
};

Contents contents_of(const std::string& folder) {
  Contents contents;
  std::error_code error, ignored;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = to_lower_ascii(entry->path().filename().string());
    // Excel marks an open file with a twin named ~$...
    if (name.starts_with('.') || name.starts_with("~$") || name == "__macosx") continue;
    if (entry->is_directory(ignored)) {
      contents.folders.push_back(entry->path());
    } else if (name.ends_with(".csv") || name.ends_with(".tsv")) {
      contents.lists.push_back(entry->path());
    }
  }
  std::ranges::sort(contents.lists);
  std::ranges::sort(contents.folders);
  return contents;
}

// Archives unpack into a folder that holds nothing but another, often of the same name.
std::string unwrapped(const std::string& folder, bool only_namesakes) {
  const Contents contents = contents_of(folder);
  if (contents.folders.size() != 1 || !contents.lists.empty()) return folder;
  const std::string& inner = contents.folders[0];
  const bool namesake = fs::path(inner).filename() == fs::path(folder).filename();
  return (namesake || !only_namesakes) && contents_of(inner).folders.size() > 1 ? inner : folder;
}

// The list or folder of a part that has one of these names. Empty if there is none with labels.
std::string find_part(const std::string& top, const Words& names) {
  Words lists;
  for (const std::string& name : names) {
    for (const char* ending : {".csv", ".tsv", "_labels.csv"}) lists.push_back(name + ending);
  }
  if (const std::string list = find_entry(top, lists); !list.empty()) return list;
  if (const std::optional<MaskFolders> masks = find_mask_folders(top))
    return find_entry(masks->masks, names).empty() ? "" : find_entry(masks->images, names);
  const std::string folder = find_entry(top, names);
  const Contents contents = contents_of(folder);
  return contents.folders.empty() && contents.lists.empty() ? "" : unwrapped(folder, true);
}

PartPaths parts_named(const std::string& top, const std::string& before, const std::string& after) {
  const auto find = [&](Words names) {
    for (std::string& name : names) name = before + name + after;
    return find_part(top, names);
  };
  return {find({"train", "training"}), find({"val", "valid", "validation", "eval", "dev"}),
          find({"test", "testing"})};
}

bool labels_are_the_folders(const LabelledFiles& listed, const LabelledFiles& foldered) {
  return listed.task == Task::classes && listed.files.size() == foldered.files.size() &&
         std::ranges::all_of(listed.files, [&](const LabelledFile& file) {
           const std::string name = listed.class_names.empty() ? std::to_string(file.label)
                                                               : listed.class_names[file.label];
           return to_nfc(fs::path(file.path).parent_path().filename().string()) == name;
         });
}

// The part itself, or the list in it.
std::string source_in(const std::string& part) {
  if (!is_image_folder(part) || find_mask_folders(part)) return part;
  const Contents contents = contents_of(part);
  return contents.lists.size() == 1 && contents.folders.size() < 2 ? contents.lists[0] : part;
}

// All the parts of a set are inputs, though only one gets read.
PartPaths guarded_parts(const std::string& path) {
  PartPaths parts = find_parts(path);
  if (parts.validation.empty() && parts.test.empty()) return parts;
  for (const std::string& part : {parts.training, parts.validation, parts.test})
    require_not_output(source_in(part));
  return parts;
}

}  // namespace

PartPaths find_parts(const std::string& path) {
  if (!is_image_folder(path)) return {path};
  const std::string top = unwrapped(path, /*only_namesakes=*/false);
  if (PartPaths plain = parts_named(top, "", ""); !plain.training.empty()) return plain;
  // Such as seg_train beside seg_test. Alone, it might be a class.
  for (const std::string& folder : contents_of(top).folders) {
    const std::string name = to_lower_ascii(fs::path(folder).filename().string());
    for (const std::string word : {"training", "train"}) {
      const size_t at = name.find(word);
      if (at == std::string::npos) continue;
      PartPaths parts = parts_named(top, name.substr(0, at), name.substr(at + word.size()));
      if (!parts.training.empty() && !(parts.validation + parts.test).empty()) return parts;
    }
  }
  return {top};
}

std::vector<std::string> unread_folders(const std::string& path) {
  const PartPaths parts = find_parts(path);
  const std::string top = unwrapped(path, /*only_namesakes=*/false);
  if (!is_image_folder(parts.training) || parts.training == top ||
      !(parts.validation + parts.test).empty())
    return {};
  std::vector<std::string> folders = contents_of(top).folders;
  std::erase_if(folders, [&](const std::string& folder) {
    return (parts.training + "/").starts_with(folder + "/") ||
           contents_of(folder).folders.size() < 2;
  });
  return folders;
}

Part read_part(const std::string& path, const Labelling& labelling) {
  const auto read = [&](const std::string& source) {
    return Part{source, find_labelled_images(source, labelling)};
  };
  if (!is_image_folder(path) || find_mask_folders(path)) return read(path);
  Contents contents = contents_of(path);
  const std::string named = find_entry(path, {"labels.csv"});
  if (!named.empty()) contents.lists = {named};
  if (contents.lists.empty()) {
    require(labelling.columns.empty(), "{} holds no list, and so no column; leave that out", path);
    return read(path);
  }
  const bool wants_list = contents.folders.size() < 2 || !labelling.columns.empty() ||
                          labelling.task.value_or(Task::classes) != Task::classes;
  Part listed;
  try {
    require(contents.lists.size() == 1,
            "{} holds several lists, such as {} and {}; name the one to use", path,
            contents.lists[0], contents.lists.back());
    listed = read(contents.lists[0]);
    if (wants_list) return listed;
    require(listed.images.damaged.size() < listed.images.files.size(),
            "none of the files in {} is there", listed.source);
  } catch (const Error& error) {
    if (wants_list) throw;
    warn(fmt::format("The folders in {} are taken as its classes, and no list is: {}", path,
                     error.what()));
    return read(path);
  }
  Labelling whole = labelling;
  whole.part = ListPart::all;
  require(!named.empty() ||
              labels_are_the_folders(find_labelled_images(listed.source, whole), read(path).images),
          "the folders in {} and the list {} label its images differently. To use the list, name "
          "it; to use the folders, move it out",
          path, listed.source);
  return listed;
}

std::string source_to_score(const std::string& path) {
  const PartPaths parts = guarded_parts(path);
  return source_in(!parts.validation.empty() ? parts.validation
                   : !parts.test.empty()     ? parts.test
                                             : path);
}

std::string source_to_train_on(const std::string& path) {
  return source_in(guarded_parts(path).training);
}

}  // namespace cortado::data
