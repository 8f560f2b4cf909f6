#include "runtime/model/cache_groups.h"

#include <algorithm>
#include <map>

namespace troupe {

namespace {

int groups_for(int layers, int size) { return (layers + size - 1) / size; }

}  // namespace

void assign_cache_groups(Architecture& model) {
  std::map<int, std::vector<LayerSites*>> by_window;
  for (LayerSites& layer : model.layers)
    by_window[layer.window < model.max_context ? layer.window : 0].push_back(&layer);

  // All pages have one size. Larger ones make fewer page tables, but a kind's last group may leave places
  // empty.
  const auto wastes_over_a_tenth = [&](int size) {
    return std::ranges::any_of(by_window, [&](const auto& kind) {
      const int layers = static_cast<int>(kind.second.size());
      return 10 * groups_for(layers, size) * size > 11 * layers;
    });
  };
  const auto groups_with = [&](int size) {
    int groups = 0;
    for (const auto& [window, layers] : by_window)
      groups += groups_for(static_cast<int>(layers.size()), size);
    return groups;
  };
  int size = model.shape.layers;
  while (wastes_over_a_tenth(size)) --size;
  while (size > 1 && groups_with(size - 1) == groups_with(size)) --size;
  model.shape.page_layers = size;

  model.cache_windows.clear();
  for (const auto& [window, layers] : by_window) {
    for (int i = 0; i < std::ssize(layers); ++i) {
      if (i % size == 0) model.cache_windows.push_back(window);
      layers[i]->cache_group = static_cast<int>(model.cache_windows.size()) - 1;
      layers[i]->place_in_page = i % size;
    }
  }
}

}  // namespace troupe
