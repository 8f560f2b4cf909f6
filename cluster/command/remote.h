#pragma once

#include <string>
#include <vector>

#include "runtime/common/json.h"
#include "troupe/adapters.h"

namespace troupe {

// A cluster's HTTP front. Routes are those under /v1/. Any answer but 200 is thrown as an Error.
class Remote {
 public:
  // The URL may end in /v1.
  Remote(std::string url, std::string api_key);

  // For a part of a route.
  static std::string escape(const std::string& text);

  // Parameters that are null are left out.
  Json get(const std::string& route, const Json& parameters = Json::object()) const;
  Json post(const std::string& route, const Json& body) const;
  Json upload(const std::string& route, const Json& fields, const std::vector<client::File>& files) const;
  void remove(const std::string& route) const;

 private:
  std::string url_;
  std::string api_key_;
};

}  // namespace troupe
