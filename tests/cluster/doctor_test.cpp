#include <catch2/catch.hpp>

#include "cluster/doctor/sample_model.h"

namespace troupe::doctor {
namespace {

TEST_CASE("the doctor's comparison shows a kernel that drops an adapter or gives no number") {
  const SampleModel model;
  Engine engine(model.load("cpu"), {});
  const std::vector<SampleModel::Answer> answers = model.answer(engine);
  CHECK(model.difference_from_cpu(answers) < SampleModel::kTolerance);

  for (SampleModel::Answer answer : answers) {
    if (answer.adapter.empty()) {
      answer.logprobs.back() = NAN;
    } else {
      answer.adapter.clear();
    }
    CHECK(model.difference_from_cpu({answer}) > 2 * SampleModel::kTolerance);
  }
}

}  // namespace
}  // namespace troupe::doctor
