#pragma once

#include <optional>
#include <string_view>

#include "bench/load/workload.h"

namespace troupe::load {

// Reads one streamed answer as it comes. Times are in seconds after the run's start.
class Answer {
 public:
  Answer(const PlannedRequest& planned, double start) : request(planned), started(start) {}

  void receive(std::string_view bytes, double now);
  // `failure` is the connection's, or empty.
  void finish(long status, std::string_view failure, double now);

  // The server's own counts where it gives them.
  int input_tokens() const { return counted_input_.value_or(request.input_tokens); }
  int output_tokens() const { return counted_output_.value_or(static_cast<int>(chunk_times.size())); }

  PlannedRequest request;
  double started;
  double ended = 0;
  std::vector<double> chunk_times;
  std::string error;

 private:
  void read_event(std::string_view data, double now);

  std::string line_;
  std::string other_text_;  // what is no event, such as the body of a refusal
  bool complete_ = false;
  std::optional<int> counted_input_;
  std::optional<int> counted_output_;
};

Report summarize(const std::vector<Answer>& answers, double seconds);

// The names in a reply of /v1/models.
std::vector<std::string> read_model_names(std::string_view body);

}  // namespace troupe::load
