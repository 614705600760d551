// A test of a net: on each sample once, or on a number of batches as in Caffe.
#pragma once

#include "framework/infer/whole_set.hpp"

namespace cortado::framework {

class Evaluation {
 public:
  // With 0 `batches` it covers the set. The passes also keep `blobs`.
  Evaluation(NetCore& net, int batches, const std::set<std::string>& blobs = {});

  // That of the first batch.
  const Pass& pass() const { return whole_set_ ? whole_set_->pass() : pass_; }
  // Says so, if the batches read some samples more often than others. Otherwise empty.
  std::string unevenness() const;

  // As in Caffe, batches go on from where `earlier_tests` tests stopped. Nothing if `visit`
  // returned false.
  std::optional<Scores> score(const WholeSet::Visit& visit, int64_t earlier_tests = 0);

 private:
  NetCore& net_;
  int batches_;
  std::optional<WholeSet> whole_set_;
  Pass pass_;
};

}  // namespace cortado::framework
