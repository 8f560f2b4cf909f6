#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "runtime/store/etcd_options.h"

namespace troupe::etcd {

// The keys from `from` to before `to`.
struct Span {
  std::string from;
  std::string to;

  static Span of(const std::string& key) { return {key, key + '\0'}; }
  // '0' is the character after '/'.
  static Span within(const std::string& folder) { return {folder + '/', folder + '0'}; }
};

struct Entry {
  std::string key;
  std::string value;
  int64_t lease = 0;  // for a put: the key ends with it
};

struct Change {
  std::vector<Entry> conditions;  // an empty value stands for no such key
  std::vector<Entry> puts;
  std::vector<Span> deletions;
};

// The little that we ask of etcd. Any thread may call it, and each call blocks. A call that throws
// Error(unavailable) may still take effect, at any later time.
class Client {
 public:
  virtual ~Client() = default;

  // In the order of their keys, and as of one moment. A `limit` of 0 is none.
  virtual std::vector<Entry> read(const Span& span, int limit) = 0;
  // All or nothing. False if a condition fails, which an earlier try at the same change may have caused.
  virtual bool change(const Change& change) = 0;

  virtual int64_t grant_lease(std::chrono::seconds life) = 0;
  // False if it has ended.
  virtual bool renew_lease(int64_t lease) = 0;
};

// Through the members' JSON gateway. It sends nothing yet. Refuses a PEM file that can't be read.
std::shared_ptr<Client> connect(const EtcdOptions& options);

}  // namespace troupe::etcd
