// Most changes to bytes break a body's JSON, so half of the time this changes one of its values instead.

#include <random>

#include "cluster/http/fields.h"
#include "tests/fuzz/http/seeds.h"

namespace troupe::fuzz {
namespace {

// Where the body begins, and its object if it is one.
std::pair<size_t, Json> find_body(std::string_view input) {
  const size_t head_end = input.find("\n\n");
  if (head_end == std::string_view::npos) return {0, nullptr};
  return {head_end + 2, Json::parse(input.substr(head_end + 2), nullptr, false)};
}

void list_values(Json& value, std::vector<Json*>& all) {
  all.push_back(&value);
  if (!value.is_structured()) return;
  for (Json& item : value) list_values(item, all);
}

// Every member of every seed, and values at the edges of their types.
std::vector<std::pair<std::string, Json>> spare_members() {
  std::vector<std::pair<std::string, Json>> members;
  for (const auto seeds : {openai_seeds, vllm_seeds, lorax_seeds, triton_seeds}) {
    for (const std::string& seed : seeds()) {
      Json body = find_body(seed).second;
      std::vector<Json*> values;
      list_values(body, values);
      for (const Json* value : values) {
        if (!value->is_object()) continue;
        for (const auto& item : value->items()) members.emplace_back(item.key(), item.value());
      }
      if (!body.is_object()) continue;
      for (const Json& edge : Json::parse(R"([null, true, 0, -1, 128, 2147483648, 18446744073709551615, 1e300,
          -1e300, 1e-300, "", "\u0000", "1e999", [], [[]], [null], {}])")) {
        members.emplace_back("n", edge);
      }
    }
  }
  return members;
}

std::string change_a_value(std::string_view input, unsigned seed) {
  static const auto members = spare_members();
  auto [start, body] = find_body(input);
  if (!body.is_object()) return "";
  std::minstd_rand random(seed);
  std::vector<Json*> values;
  list_values(body, values);
  Json& target = random() % 4 == 0 ? body : *values[random() % values.size()];
  const auto& [key, value] = members[random() % members.size()];
  const unsigned action = random() % 4;
  if (target.is_structured() && !target.empty() && action == 0) {
    target.erase(std::next(target.begin(), random() % target.size()));
  } else if (target.is_object() && (action > 1 || &target == &body)) {
    target[key] = value;
  } else if (target.is_array() && action > 1) {
    target.push_back(action == 2 || target.empty() ? value : Json(target.back()));
  } else {
    target = value;
  }
  return std::string(input.substr(0, start)) + http::dump(body);
}

}  // namespace
}  // namespace troupe::fuzz

// Weak, since only a build with libFuzzer has it.
extern "C" [[gnu::weak]] size_t LLVMFuzzerMutate(char* data, size_t size, size_t max_size);

extern "C" size_t LLVMFuzzerCustomMutator(char* data, size_t size, size_t max_size, unsigned seed) {
  const std::string changed = seed % 2 == 0 ? troupe::fuzz::change_a_value({data, size}, seed) : "";
  if (changed.empty() || changed.size() > max_size) return LLVMFuzzerMutate(data, size, max_size);
  return changed.copy(data, max_size);
}
