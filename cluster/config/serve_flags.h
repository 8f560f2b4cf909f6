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
  bool any_gpus = false;                           // `--device cuda`: take as many as one group needs
  std::map<std::string, std::string> environment;  // to be set before anything is fetched
  std::vector<std::string> notes;                  // about flags that have no effect here
  struct {
    std::optional<bool> allowed;
    std::string host;
    std::optional<uint16_t> port;
  } grpc;
};

struct GivenFlag {
  std::string name;        // with its dashes
  std::string value;       // "true" for a switch
  bool continues = false;  // it is a further value of the flag before
};

struct ServeFlag {
  enum class Takes { nothing, value, values };
  enum class Fate { own, honoured, unneeded, refused };  // the last three are other servers' flags

  std::vector<std::string> names;
  Takes takes = Takes::value;
  std::string help;
  std::function<void(ServeSetup&, const GivenFlag&)> apply;
  Fate fate = Fate::own;
  std::vector<std::string> harmless;  // the values with which a refused flag passes
};

// The one table of them, from which the help is made.
const std::vector<ServeFlag>& serve_flags();
// A switch is also found as --no-NAME. Null if there is none.
const ServeFlag* find_serve_flag(const std::string& name);
// With dashes for underscores.
std::string plain_flag_name(std::string name);

// Where the model is a Triton model repository, its files give the flags that `given` doesn't.
ServeSetup read_serve_flags(const std::vector<GivenFlag>& given);

}  // namespace troupe
