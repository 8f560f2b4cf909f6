#pragma once

// Weighted combinations of adapters, as PEFT's add_weighted_adapter makes them.

#include <span>
#include <string>
#include <string_view>

#include "runtime/adapter/content.h"
#include "runtime/model/architecture.h"

namespace troupe {

inline constexpr size_t kMaxBlendParts = 16;

// All but `cat`, which is the exact weighted sum of the updates, need parts of equal rank.
enum class BlendStrategy { linear, ties, dare_linear, dare_ties, cat };
enum class MajoritySign { total, frequency };

// These take the names above in any letter case, and refuse others.
BlendStrategy parse_blend_strategy(std::string_view name);
MajoritySign parse_majority_sign(std::string_view name);

struct BlendOptions {
  BlendStrategy strategy = BlendStrategy::linear;
  double density = 1;  // the share of each matrix that TIES and DARE keep
  MajoritySign majority_sign = MajoritySign::total;
};

struct BlendPart {
  AdapterContent content;
  double weight = 1;
};

// The same arguments give the same content, DARE's choices included. The blend has the text files of its
// first part that has any.
AdapterContent blend_adapters(std::span<const BlendPart> parts, const BlendOptions& options,
                              const Architecture& architecture);

}  // namespace troupe
