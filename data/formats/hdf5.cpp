#include "data/formats/hdf5.hpp"

#include "cortado/require.hpp"
#include "data/files.hpp"
#include "data/formats/mistaken_files.hpp"
#include "data/outputs.hpp"

#ifdef CORTADO_WITH_HDF5
#include <hdf5.h>
#endif

namespace cortado::data {

bool is_hdf5_file(const std::string& path) {
  constexpr std::string_view kSignature = "\x89HDF\r\n\x1a\n";
  return read_start(path, kSignature.size()) == kSignature;
}

#ifdef CORTADO_WITH_HDF5
namespace {

// Releases any kind of identifier.
struct Handle {
  const hid_t id;

  explicit Handle(hid_t opened) : id(opened) {}
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() {
    if (id >= 0) H5Idec_ref(id);
  }
};

hid_t with_parent_groups() {
  const hid_t list = H5Pcreate(H5P_LINK_CREATE);
  H5Pset_create_intermediate_group(list, 1);
  return list;
}

// Without the time of writing, equal contents make equal files.
hid_t without_times(hid_t kind) {
  const hid_t list = H5Pcreate(kind);
  H5Pset_obj_track_times(list, false);
  return list;
}

std::recursive_mutex library_mutex;

}  // namespace

void require_hdf5() {}

Hdf5File::Hdf5File(std::string path, Mode mode) : lock_(library_mutex), path_(std::move(path)) {
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);  // or the library prints a stack of its own
  if (mode == Mode::read) {
    require(path_exists(path_), "cannot read {}: No such file or directory", path_);
    require_not_output(path_);
    file_ = H5Fopen(path_.c_str(), H5F_ACC_RDONLY, H5P_DEFAULT);
    if (file_ < 0) refuse_mistaken_file(path_);
    require(file_ >= 0, "{} is not a whole, readable HDF5 file", path_);
  } else {
    const Handle access(H5Pcreate(H5P_FILE_ACCESS));
    H5Pset_fapl_core(access.id, size_t{16} << 20, /*backing_store=*/false);
    const Handle creation(without_times(H5P_FILE_CREATE));
    file_ =
        checked(H5Fcreate((path_ + ".memory").c_str(), H5F_ACC_TRUNC, creation.id, access.id), "/");
  }
}

Hdf5File::~Hdf5File() { H5Fclose(file_); }

int64_t Hdf5File::checked(int64_t result, const std::string& name) const {
  require(result >= 0, "\"{}\" in {} is missing, damaged or of another kind", name, path_);
  return result;
}

bool Hdf5File::contains(const std::string& name) const {
  return H5Lexists(file_, name.c_str(), H5P_DEFAULT) > 0;
}

bool Hdf5File::is_group(const std::string& name) const {
  return Handle(H5Gopen2(file_, name.c_str(), H5P_DEFAULT)).id >= 0;
}

std::vector<std::string> Hdf5File::children(const std::string& group) const {
  std::vector<std::string> names;
  const auto collect = [](hid_t, const char* name, const H5L_info_t*, void* list) -> herr_t {
    static_cast<std::vector<std::string>*>(list)->emplace_back(name);
    return 0;
  };
  checked(H5Literate_by_name(file_, group.c_str(), H5_INDEX_NAME, H5_ITER_INC, nullptr, collect,
                             &names, H5P_DEFAULT),
          group);
  return names;
}

Dims Hdf5File::sizes(const std::string& name) const {
  const Handle dataset(checked(H5Dopen2(file_, name.c_str(), H5P_DEFAULT), name));
  const Handle space(checked(H5Dget_space(dataset.id), name));
  hsize_t sizes[H5S_MAX_RANK];
  const int64_t rank = checked(H5Sget_simple_extent_dims(space.id, sizes, nullptr), name);
  return {sizes, sizes + rank};
}

Array Hdf5File::read(const std::string& name) const {
  Array array{.sizes = sizes(name)};
  array.values.resize(product(array.sizes));
  const Handle dataset(H5Dopen2(file_, name.c_str(), H5P_DEFAULT));
  checked(H5Dread(dataset.id, H5T_NATIVE_FLOAT, H5S_ALL, H5S_ALL, H5P_DEFAULT, array.values.data()),
          name);
  return array;
}

int64_t Hdf5File::read_integer(const std::string& name) const {
  checked(product(sizes(name)) == 1 ? 0 : -1, name);
  const Handle dataset(H5Dopen2(file_, name.c_str(), H5P_DEFAULT));
  int64_t value = 0;
  checked(H5Dread(dataset.id, H5T_NATIVE_INT64, H5S_ALL, H5S_ALL, H5P_DEFAULT, &value), name);
  return value;
}

std::string Hdf5File::read_text(const std::string& name) const {
  checked(product(sizes(name)) == 1 ? 0 : -1, name);
  const Handle dataset(H5Dopen2(file_, name.c_str(), H5P_DEFAULT));
  const Handle type(H5Dget_type(dataset.id));
  checked(H5Tget_class(type.id) == H5T_STRING && H5Tis_variable_str(type.id) == 0 ? 0 : -1, name);
  std::string text(H5Tget_size(type.id) + 1, '\0');
  checked(H5Dread(dataset.id, type.id, H5S_ALL, H5S_ALL, H5P_DEFAULT, text.data()), name);
  return text.substr(0, text.find('\0'));
}

std::string Hdf5File::read_bytes(const std::string& name) const {
  const int64_t count = product(sizes(name));
  const Handle dataset(H5Dopen2(file_, name.c_str(), H5P_DEFAULT));
  const Handle type(H5Dget_type(dataset.id));
  checked(H5Tequal(type.id, H5T_NATIVE_UINT8) > 0 ? 0 : -1, name);
  std::string bytes(count, '\0');
  checked(H5Dread(dataset.id, type.id, H5S_ALL, H5S_ALL, H5P_DEFAULT, bytes.data()), name);
  return bytes;
}

void Hdf5File::add_group(const std::string& name) {
  if (contains(name)) return;
  const Handle links(with_parent_groups()), creation(without_times(H5P_GROUP_CREATE));
  const Handle group(
      checked(H5Gcreate2(file_, name.c_str(), links.id, creation.id, H5P_DEFAULT), name));
}

void Hdf5File::write_dataset(const std::string& name, int64_t type, const Dims& sizes,
                             const void* values) {
  const std::vector<hsize_t> extents(sizes.begin(), sizes.end());
  const Handle space(H5Screate_simple(static_cast<int>(extents.size()), extents.data(), nullptr));
  const Handle links(with_parent_groups()), creation(without_times(H5P_DATASET_CREATE));
  const Handle dataset(checked(
      H5Dcreate2(file_, name.c_str(), type, space.id, links.id, creation.id, H5P_DEFAULT), name));
  checked(H5Dwrite(dataset.id, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, values), name);
}

void Hdf5File::write(const std::string& name, const Array& array) {
  write_dataset(name, H5T_NATIVE_FLOAT, array.sizes, array.values.data());
}

void Hdf5File::write_integer(const std::string& name, int64_t value) {
  write_dataset(name, H5T_NATIVE_INT64, {1}, &value);
}

void Hdf5File::write_text(const std::string& name, const std::string& text) {
  const Handle type(H5Tcopy(H5T_C_S1));
  H5Tset_size(type.id, text.size() + 1);
  write_dataset(name, type.id, {}, text.c_str());
}

void Hdf5File::write_bytes(const std::string& name, std::string_view bytes) {
  write_dataset(name, H5T_NATIVE_UINT8, {std::ssize(bytes)}, bytes.data());
}

void Hdf5File::save() {
  checked(H5Fflush(file_, H5F_SCOPE_GLOBAL), "/");
  std::string image(checked(H5Fget_file_image(file_, nullptr, 0), "/"), '\0');
  checked(H5Fget_file_image(file_, image.data(), image.size()), "/");
  write_file(path_, image);
}

#else

void require_hdf5() { fail("this build has no HDF5; install libhdf5-dev and rebuild"); }

// The constructor throws, so the rest is never reached.
Hdf5File::Hdf5File(std::string path, Mode /*mode*/) { within(path, require_hdf5); }
Hdf5File::~Hdf5File() = default;
bool Hdf5File::contains(const std::string&) const { return false; }
bool Hdf5File::is_group(const std::string&) const { return false; }
std::vector<std::string> Hdf5File::children(const std::string&) const { return {}; }
Dims Hdf5File::sizes(const std::string&) const { return {}; }
Array Hdf5File::read(const std::string&) const { return {}; }
int64_t Hdf5File::read_integer(const std::string&) const { return 0; }
std::string Hdf5File::read_text(const std::string&) const { return {}; }
std::string Hdf5File::read_bytes(const std::string&) const { return {}; }
void Hdf5File::add_group(const std::string&) {}
void Hdf5File::write(const std::string&, const Array&) {}
void Hdf5File::write_integer(const std::string&, int64_t) {}
void Hdf5File::write_text(const std::string&, const std::string&) {}
void Hdf5File::write_bytes(const std::string&, std::string_view) {}
void Hdf5File::save() {}

#endif

}  // namespace cortado::data
