#pragma once

#include <map>
#include <memory>
#include <string>

#include "troupe/generation.h"
#include "troupe/status.h"

namespace troupe::http {

// Adapters beyond the first so many share the label "(other)".
inline constexpr size_t kMaxAdapterLabels = 100;

// What this front has counted, and the cluster's status, for Prometheus. Any thread may call it.
class Metrics {
 public:
  explicit Metrics(const std::string& base);
  ~Metrics();

  void count_reply(const std::string& route, int status, const std::string& tenant);
  void time_first_token(const std::string& adapter, double seconds);
  // Later tokens that arrived together, `seconds` after the one before.
  void time_tokens(double seconds, size_t tokens);
  void count_answer(const std::string& adapter, const client::Finish& finish, double seconds);
  // Of an answer that has finished, failed or been abandoned.
  void count_tokens(const std::string& adapter, const std::string& tenant, int prompt, int generated);
  void count_abort(int answers);

  // In Prometheus's text format. `busy` has adapters' fingerprints, by their names.
  std::string render(const client::Status& status, int connections,
                     const std::map<std::string, std::string>& busy) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace troupe::http
