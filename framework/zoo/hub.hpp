// Files from Hugging Face, which are fetched once and then kept in the cache.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace cortado::framework {

// The size and the checksum pin its content, whoever serves it.
struct HubFile {
  std::string repository;
  std::string name;
  size_t bytes = 0;
  std::string sha256;

  std::string url() const;   // below $HF_ENDPOINT, if that is set
  std::string path() const;  // in the cache
};

std::string hub_cache_folder();

// Sees to it that each file's path() holds exactly its content, and downloads those for which it
// does not. Any number of threads and processes may call it at once. If it cannot, as under
// $HF_HUB_OFFLINE, it throws and says which files to put where.
void fetch(const std::vector<HubFile>& files);

}  // namespace cortado::framework
