#pragma once

#include <string>
#include <vector>

namespace troupe {

struct EtcdOptions {
  std::vector<std::string> endpoints;  // none: the cluster has one head
  std::string prefix = "/troupe/";     // of all its keys
  // PEM files. Each may be empty.
  std::string authority;
  std::string certificate;
  std::string key;
};

}  // namespace troupe
