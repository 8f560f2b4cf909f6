#pragma once

// Each of Triton's gRPC methods as a request to one of its HTTP routes.

#include <functional>
#include <string>
#include <string_view>

namespace troupe::rpc {

// What one message asks. Messages are in Protocol Buffers' wire format.
struct Question {
  std::string id;      // the caller's, in a stream
  std::string target;  // of the route
  std::string body;    // empty for a GET
  // Makes a message of the route's reply, or of one of its events. Throws a Problem if that tells of one.
  std::function<std::string(int status, std::string_view text)> answer;
};

struct Method {
  std::string_view name;
  // Throws a Problem, by when `question` has its id.
  void (*read)(const std::string& message, Question& question);
  bool streams = false;
};

// Null if it is not served.
const Method* find_method(std::string_view name);

// The message that tells of one request's failure, in a stream that goes on.
std::string error_in_stream(const std::string& id, const std::string& cause);

}  // namespace troupe::rpc
