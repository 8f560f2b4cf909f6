#include "runtime/model/safetensors.h"

#include <catch2/catch.hpp>
#include <cmath>

#include "runtime/common/json.h"

namespace troupe::test {
namespace {

using Catch::Contains;

TEST_CASE("a safetensors header that misdescribes its tensors is refused") {
  const auto tensor = [](const Json& shape, int begin, int end) {
    return Json{{"dtype", "F16"}, {"shape", shape}, {"data_offsets", {begin, end}}};
  };
  const auto [header, cause] = GENERATE_COPY(table<Json, const char*>({
      {{{"a", tensor({2}, 0, 4)}, {"b", tensor({2}, 2, 6)}}, "b overlaps"},
      {{{"a", tensor({1}, 2, 4)}, {"b", tensor({3}, 0, 6)}}, "b overlaps"},
      {{{"a", tensor({0, UINT64_MAX}, 0, 0)}}, "valid dtype, shape"},
      {{{"a", tensor(std::vector(9, 1), 0, 2)}}, "valid dtype, shape"},
      {{{"a", tensor({1LL << 32, 1LL << 32}, 0, 0)}}, "but 0 bytes"},
      {{{"a\n", tensor({1}, 0, 2)}}, R"("a\n" has a control character)"},
      {{{std::string(513, 'a'), tensor({1}, 0, 2)}}, "more than 512 bytes"},
      {{{"__metadata__", "text"}}, "metadata is not an object"},
  }));
  const std::string text = header.dump();
  const uint64_t length = text.size();
  const std::string file =
      std::string(reinterpret_cast<const char*>(&length), sizeof length) + text + std::string(16, 0);
  CHECK_THROWS_WITH(parse_safetensors(file, "file"), Contains(cause));
}

TEST_CASE("fp16 widens exactly") {
  const std::array<uint16_t, 5> halves = {0x3C00, 0xC100, 0x0001, 0x7BFF, 0xFC00};
  const TensorView tensor{DType::f16, {5}, {reinterpret_cast<const char*>(halves.data()), sizeof(halves)}};
  CHECK(tensor.floats() == std::vector<float>{1, -2.5, 0x1p-24, 65504, -INFINITY});
  CHECK(std::isnan(TensorView{DType::f16, {1}, "\x01\x7C"}.floats().at(0)));
}

}  // namespace
}  // namespace troupe::test
