#pragma once

#include <functional>
#include <string>

#include "cluster/host/records.h"
#include "cluster/host/state_dir.h"
#include "cluster/http/front.h"

namespace troupe {

class Node;

// The hooks by which `cluster run` adds its probes and follows its file.
struct NodeOnlooker {
  http::Front::Interceptor answer_first;  // sees each request before the front's routes do
  // Called about once a second on a thread of its own, from when the node could serve without the head. What
  // it throws is logged.
  std::function<void(const Node&)> look;
};

// The life of a node whose lock this process holds, until it is no longer wanted.
void serve_node(const StateDir& state, const NodeSpec& spec, NodeOnlooker onlooker = {});

// The same under a supervisor, from the installed spec. Returns the exit status.
int run_node(const StateDir& state, const std::string& name);

}  // namespace troupe
