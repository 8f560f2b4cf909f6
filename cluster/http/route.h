#pragma once

#include "cluster/http/call.h"

namespace troupe::http {

struct Route {
  std::string_view method;
  std::string_view path;  // see match_path
  Access access;
  // `fields` is the body of a POST, and otherwise the query. It lasts only until the handler returns.
  void (*handle)(Call& call, Fields& fields);
  ErrorFormat error_format;
  bool takes_upload = false;
};

// Each of routes/ lists its own. The first that matches is taken.
const std::vector<Route>& all_routes();

std::vector<Route> openai_routes();
std::vector<Route> responses_routes();
std::vector<Route> anthropic_routes();
std::vector<Route> vllm_routes();
std::vector<Route> trainer_routes();
std::vector<Route> token_routes();
std::vector<Route> pooling_routes();
std::vector<Route> lorax_routes();
std::vector<Route> triton_routes();
std::vector<Route> adapter_routes();
std::vector<Route> tenant_routes();
std::vector<Route> monitoring_routes();

// Also the format of every route that belongs to no other dialect.
ErrorReply openai_error(const Problem& problem);
// 200 if a worker makes progress, else 503.
void check_health(Call& call, Fields& fields);

}  // namespace troupe::http
