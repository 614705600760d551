// The images of a prediction, as a data set in which a bad file does not stop the others.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "data/formats/dataset.hpp"
#include "framework/model.hpp"

namespace cortado::framework {

class GivenImages {
 public:
  explicit GivenImages(std::vector<Image> images);

  int64_t size() const { return std::ssize(images_); }
  const std::string& file(int64_t index) const { return images_[index].file; }

  // For a layer with these settings. A black image stands in for each that cannot be read or does
  // not fit, so that the files need no pass beforehand. The result must not outlive this.
  std::unique_ptr<data::Dataset> open(const data::Decoding& decoding,
                                      const proto::TransformationParameter& transform);
  // Why a black image stood in for this one, once it has been read.
  std::optional<std::string> fault(int64_t index) const;

  // Runs `action` on the bytes of the image's file. Returns false if that has ever thrown for this
  // image, and keeps the message as its fault.
  bool attempt(int64_t index, const std::function<void(const std::string& bytes)>& action);
  // For when all have a fault.
  [[noreturn]] void refuse_all() const;

 private:
  class Reader;

  const std::vector<Image> images_;
  mutable std::mutex mutex_;
  std::map<int64_t, std::string> faults_;
};

}  // namespace cortado::framework
