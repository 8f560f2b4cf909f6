#include "runtime/model/kv_scales.h"

#include <algorithm>
#include <cmath>

#include "runtime/common/error.h"

namespace troupe {

std::vector<float> claim_kv_scales(TensorFiles& files, const std::string& attention, int kv_heads) {
  // Queries and the softmax's weights keep their precision.
  for (const char* name : {".q_scale", ".q_proj.q_scale", ".prob_scale"}) {
    if (files.has(attention + name)) files.claim(attention + name);
  }
  const auto claim = [&](const std::string& key) {
    std::vector<float> own = files.claim(key).floats();
    std::ranges::replace(own, 0.0F, 1.0F);  // it was never calibrated
    if ((own.size() != 1 && std::ssize(own) != kv_heads) ||
        !std::ranges::all_of(own, [](float scale) { return std::isnormal(scale) && scale > 0; })) {
      refuse("{}: tensor {} must be a positive scale, for all KV heads or for each", files.folder(), key);
    }
    own.resize(kv_heads, float{own.front()});
    return own;
  };
  std::vector<std::vector<float>> found;
  for (const auto& names : {std::vector{".k_scale", ".k_proj.k_scale", ".qkv_proj.k_scale", ".kv_scale"},
                            std::vector{".v_scale", ".v_proj.v_scale", ".qkv_proj.v_scale"}}) {
    const auto name =
        std::ranges::find_if(names, [&](const char* one) { return files.has(attention + one); });
    if (name != names.end()) found.push_back(claim(attention + *name));
  }
  if (found.empty()) return {};
  // A lone scale serves keys and values.
  std::vector<float> scales = found.front();
  scales.insert(scales.end(), found.back().begin(), found.back().end());
  return scales;
}

}  // namespace troupe
