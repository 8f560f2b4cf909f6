#pragma once

// The request fields of OpenAI, vLLM, LoRAX and LMDeploy that set nothing here.

#include <span>
#include <string>
#include <string_view>

namespace troupe::http {

class Fields;

struct ForeignFields {
  static constexpr std::string_view kAnyValue = "";

  std::string_view names;     // with spaces between
  std::string_view harmless;  // the JSON of the one value that asks for nothing, or kAnyValue
  std::string_view remark;    // why any value will do, or else what to do instead

  std::string verdict() const;
};

std::span<const ForeignFields> foreign_fields();

// In place of refuse_unknown(), once a route has read the fields that it honours.
void refuse_the_rest(Fields& fields);

}  // namespace troupe::http
