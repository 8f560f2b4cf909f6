#pragma once

#include <mutex>
#include <vector>

#include "troupe/client.h"

namespace troupe::http {

// However many scrape at once, the cluster gets one question at a time. Nobody gets an answer that is older
// than their own question. Any thread may call it.
class StatusFeed : public std::enable_shared_from_this<StatusFeed> {
 public:
  explicit StatusFeed(client::StatusQuery query) : query_(query) {}

  // `cluster` must live until detach().
  void ask(const client::Client& cluster, client::Callback<client::Status> done);
  void detach();

 private:
  void begin_round();

  const client::StatusQuery query_;
  std::recursive_mutex mutex_;  // a client that can't ask may answer within the call
  const client::Client* cluster_ = nullptr;
  bool asking_ = false;
  std::vector<client::Callback<client::Status>> waiting_;
};

}  // namespace troupe::http
