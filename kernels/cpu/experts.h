#pragma once

#include <vector>

#include "kernels/cpu/linear.h"

namespace troupe::kernels::cpu {

// Runs layers of experts. Each pair of a token and an expert that it chose gets a row, sorted by expert, so
// an expert's weights are read once.
class ExpertRunner {
 public:
  explicit ExpertRunner(const ModelShape& shape) : shape_(shape.experts), hidden_(shape.hidden) {}

  void run(const Step& step, LinearRunner& linear, const Experts& experts, Rows scores, Rows in, Rows out);

  // How many floats of working rows it keeps for each token of a step.
  static size_t floats_for_token(const ModelShape& shape);

 private:
  struct Choice {
    int expert;
    float weight;
    int row;
  };

  std::span<Choice> choices_of(size_t token) {
    return std::span(choices_).subspan(token * shape_.chosen, shape_.chosen);
  }
  void choose(const Experts& experts, const float* scores, std::span<Choice> chosen) const;
  void sort_by_expert(const Step& step);

  ExpertShape shape_;
  int hidden_;
  std::vector<Choice> choices_;
  std::vector<int> sources_;  // each row's token
  std::vector<ExpertRows> groups_;
  std::vector<AdapterRows> adapters_;
  Scratch widened_;
  Scratch results_;
};

}  // namespace troupe::kernels::cpu
