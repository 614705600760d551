// A cache of bounded size, for what is made once a shape in a process that may meet any number.
#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <tuple>
#include <utility>

namespace cortado {

// Holds the `capacity` entries that were used last. It has no lock.
template <class Key, class Value>
class RecentlyUsed {
 public:
  explicit RecentlyUsed(size_t capacity) : capacity_(capacity) {}

  // The value for this key, from make() if there is none. make() may use the cache itself.
  template <class Make>
  Value get(const Key& key, Make make) {
    auto entry = entries_.find(key);
    if (entry == entries_.end()) {
      Value value = make();
      bool fresh = false;
      std::tie(entry, fresh) = entries_.try_emplace(key, Entry{std::move(value)});
      if (fresh) entry->second.place = order_.insert(order_.end(), &entry->first);
    }
    order_.splice(order_.end(), order_, entry->second.place);
    if (entries_.size() > capacity_) {
      entries_.erase(entries_.find(*order_.front()));
      order_.pop_front();
    }
    return entry->second.value;
  }

 private:
  struct Entry {
    Value value;
    typename std::list<const Key*>::iterator place;
  };

  size_t capacity_;
  std::map<Key, Entry> entries_;
  std::list<const Key*> order_;  // the longest unused first
};

}  // namespace cortado
