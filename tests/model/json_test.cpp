#include "runtime/common/json.h"

#include <catch2/catch.hpp>

namespace troupe::test {
namespace {

using Catch::Contains;

TEST_CASE("JSON keeps its keys' order, and of equal keys the last value") {
  const char* text = R"({"b": 1, "a": [null, true, -2, 2.5, "x", {}, []], "b": {"c": 3}})";
  CHECK(parse_json(text, "body").dump() == R"({"b":{"c":3},"a":[null,true,-2,2.5,"x",{},[]]})");
  CHECK(parse_sorted_json(text, "body") == SortedJson::parse(text));
}

TEST_CASE("JSON past a limit is refused") {
  CHECK_THROWS_WITH(parse_json(std::string(100000, '['), "body"), Contains("body nests deeper than 64"));
  std::string wide = "{";
  for (size_t key = 0; key <= kMaxJsonKeys; ++key) wide += "\"k\":1,";
  CHECK_THROWS_WITH(parse_json(wide, "body"), Contains("more than 16384 keys"));
  std::string many(2 * (1 << 22) + 1, ',');
  for (size_t at = 1; at < many.size(); at += 2) many[at] = '0';
  many.front() = '[';
  many.back() = ']';
  CHECK_THROWS_WITH(parse_json(many, "body"), Contains("more than 4194304 values"));
  CHECK_THROWS_WITH(parse_json("{\n\"a\": 1,\n}", "body"), Contains("line 3"));
}

}  // namespace
}  // namespace troupe::test
