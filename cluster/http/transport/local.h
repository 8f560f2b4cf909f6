#pragma once

// A request that reaches the routes from within the process: one of gRPC, or a line of a batch.

#include "cluster/http/transport/exchange.h"

namespace troupe::http {

struct LocalReply {
  int status = 0;
  std::string text;  // a whole body, or one server-sent event; empty at the end of a stream
  bool last = false;
  // Keep it until the text has been passed on. Until then the text counts against the front's memory and
  // the request against its connections, and a server that stops waits.
  std::shared_ptr<void> receipt;
};

// Its callbacks may run on any thread, and must not block.
struct LocalRequest {
  RequestHead head;
  std::string body;
  std::function<void(LocalReply)> on_reply;
  // Its tenant holds more than its share, so the receipts must go at once.
  Task on_eviction = [] {};
};

}  // namespace troupe::http
