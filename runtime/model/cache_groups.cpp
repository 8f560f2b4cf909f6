#include "runtime/model/cache_groups.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace troupe {

void assign_cache_groups(Architecture& model) {
  kernels::ModelShape& shape = model.shape;
  // The layers that keep KV, sorted into kinds by their window and by whether their heads are global.
  std::map<std::pair<int, bool>, std::vector<AttentionSites*>> kinds;
  for (LayerSites& layer : model.layers) {
    if (!layer.attention || layer.attention->kv_source == kernels::KvSource::earlier_layer) continue;
    AttentionSites& own = *layer.attention;
    kinds[{own.window < model.max_context ? own.window : 0, own.global_heads}].push_back(&own);
  }

  // `room` is a page's size, and `widths` what one layer takes of it, with plain and with global heads. Both
  // count in the largest unit that divides the two widths.
  std::array widths = {shape.kv_heads * shape.head_size, shape.global.kv_heads * shape.global.size};
  const int unit = std::gcd(widths[0], widths[1]);
  for (int& width : widths) width /= unit;
  const auto groups_of = [&](const auto& kind, int64_t room) {
    const int64_t in_page = room / widths[kind.first.second];
    return (std::ssize(kind.second) + in_page - 1) / in_page;
  };
  // All pages have one size. Larger ones make fewer page tables, but a kind's last group may leave places
  // empty.
  const auto wastes_over_a_tenth = [&](int64_t room) {
    return std::ranges::any_of(kinds, [&](const auto& kind) {
      return 10 * groups_of(kind, room) * room > 11 * std::ssize(kind.second) * widths[kind.first.second];
    });
  };
  const auto groups_with = [&](int64_t room) {
    int64_t groups = 0;
    for (const auto& kind : kinds) groups += groups_of(kind, room);
    return groups;
  };
  const int least = std::ranges::max(widths);
  int64_t room = int64_t{shape.layers} * least;
  while (room > least && wastes_over_a_tenth(room)) --room;
  while (room > least && groups_with(room - 1) == groups_with(room)) --room;
  shape.page_layers = static_cast<int>(room / widths[0]);
  if (widths[1] > 0) shape.global.page_layers = static_cast<int>(room / widths[1]);

  model.cache_windows.clear();
  for (const auto& [kind, layers] : kinds) {
    const int size = kind.second ? shape.global.page_layers : shape.page_layers;
    for (int i = 0; i < std::ssize(layers); ++i) {
      if (i % size == 0) model.cache_windows.push_back(kind.first);
      layers[i]->cache_group = static_cast<int>(model.cache_windows.size()) - 1;
      layers[i]->place_in_page = i % size;
    }
  }
  for (LayerSites& layer : model.layers) {
    if (!layer.attention) continue;
    const AttentionSites& writer = *model.layers[layer.attention->kv_layer].attention;
    layer.attention->cache_group = writer.cache_group;
    layer.attention->place_in_page = writer.place_in_page;
  }
}

}  // namespace troupe
