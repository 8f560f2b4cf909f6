#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace troupe::jinja {

inline constexpr size_t kMaxTemplateBytes = 1 << 20;
inline constexpr size_t kMaxSteps = 20'000'000;

struct Statement;

// A Jinja template in the environment that transformers gives chat templates. Immutable, and safe to run
// untrusted: see budget.h. Errors are Error(invalid) and name the line.
class Template {
 public:
  explicit Template(std::string_view source);

  // `variables` is an object.
  std::string render(const nlohmann::ordered_json& variables, size_t max_steps = kMaxSteps) const;

 private:
  std::shared_ptr<const std::vector<Statement>> body_;
};

}  // namespace troupe::jinja
