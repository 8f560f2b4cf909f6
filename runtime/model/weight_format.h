#pragma once

#include <array>
#include <string_view>
#include <utility>

#include "kernels/packing.h"

namespace troupe {

// The tool whose form a checkpoint has. NF4 and FP8 can also be made at load.
enum class Quantisation { none, nf4, fp8, gptq, awq, compressed_tensors, modelopt, mxfp4 };

std::string_view name_of(Quantisation quantisation);
// Also takes other servers' names, and refuses the rest.
Quantisation parse_quantisation(std::string_view name);

// Each kind of packing, with its usual group.
inline constexpr std::array<std::pair<std::string_view, kernels::Packing>, 6> kPackings = {
    {{"nf4", kernels::kNf4},
     {"fp8", kernels::kFp8},
     {"int4", kernels::integers(4, kernels::kLargestGroup)},
     {"int8", kernels::integers(8, kernels::kLargestGroup)},
     {"nvfp4", kernels::kNvfp4},
     {"mxfp4", kernels::kMxfp4}}};

// One of those names, or "bf16".
std::string_view name_of(kernels::Packing packing);

// How one module is quantised.
struct WeightFormat {
  // Its group is the largest that lies within the files' groups. A shard's may be smaller.
  kernels::Packing packing;
  // These apply only to integer formats.
  int stored_group = 0;    // 0: a whole row
  bool symmetric = false;  // the files hold no zero points
  bool zeros_less_one = false;
  bool reordered = false;  // a group's inputs are not neighbours

  bool operator==(const WeightFormat&) const = default;
};

}  // namespace troupe
