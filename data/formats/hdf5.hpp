// The little of HDF5 that Caffe's files use.
#pragma once

#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "data/array.hpp"

namespace cortado::data {

// Tells by content, and works in a build without HDF5.
bool is_hdf5_file(const std::string& path);
// Throws in a build without HDF5.
void require_hdf5();

// Names are paths within the file. The library is not thread-safe, so other threads wait while a
// file is open.
class Hdf5File {
 public:
  enum class Mode { read, create };

  Hdf5File(std::string path, Mode mode);
  Hdf5File(const Hdf5File&) = delete;
  Hdf5File& operator=(const Hdf5File&) = delete;
  ~Hdf5File();

  bool contains(const std::string& name) const;
  bool is_group(const std::string& name) const;
  std::vector<std::string> children(const std::string& group) const;
  Dims sizes(const std::string& name) const;
  Array read(const std::string& name) const;
  int64_t read_integer(const std::string& name) const;
  std::string read_text(const std::string& name) const;
  std::string read_bytes(const std::string& name) const;

  // These make the groups above the name as needed.
  void add_group(const std::string& name);
  void write(const std::string& name, const Array& array);
  void write_integer(const std::string& name, int64_t value);
  void write_text(const std::string& name, const std::string& text);
  // Any bytes, as an array of uint8.
  void write_bytes(const std::string& name, std::string_view bytes);
  // A created file is built in memory; this puts it at its path, whole or not at all. It holds
  // no clock times.
  void save();

 private:
  int64_t checked(int64_t result, const std::string& name) const;
  void write_dataset(const std::string& name, int64_t type, const Dims& sizes, const void* values);

  std::unique_lock<std::recursive_mutex> lock_;
  std::string path_;
  int64_t file_ = -1;
};

}  // namespace cortado::data
