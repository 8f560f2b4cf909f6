#pragma once

// The flags of `cluster serve`: its own, and those of vLLM, LoRAX, LMDeploy and Triton.

#include <functional>
#include <string>
#include <vector>

#include "cluster/config/config.h"

namespace troupe {

struct ServeSetup {
  ClusterConfig config;  // its state_dir is empty unless one was given
  std::string revision;
  std::vector<std::string> notes;  // about flags that have no effect here
};

struct GivenFlag {
  std::string name;   // with its dashes
  std::string value;  // "true" for a switch
};

struct ServeFlag {
  enum class Takes { nothing, value, values };

  std::vector<std::string> names;
  Takes takes = Takes::value;
  std::string help;
  std::function<void(ServeSetup&, const GivenFlag&)> apply;
  bool foreign = false;  // it only keeps another server's command line working
};

const std::vector<ServeFlag>& serve_flags();

// Where the model is a Triton model repository, its files give the flags that `given` doesn't.
ServeSetup read_serve_flags(const std::vector<GivenFlag>& given);

}  // namespace troupe
