#include "runtime/model/cache_groups.h"

#include <algorithm>
#include <map>

namespace troupe {

void assign_cache_groups(Architecture& model) {
  std::map<int, std::vector<LayerSites*>> by_window;
  for (LayerSites& layer : model.layers)
    by_window[layer.window < model.max_context ? layer.window : 0].push_back(&layer);

  // All pages have one size. Larger ones make fewer page tables, but a kind's last group may leave places
  // empty.
  const auto places_with = [&](int size) {
    int places = 0;
    for (const auto& [window, layers] : by_window)
      places += (static_cast<int>(layers.size()) + size - 1) / size * size;
    return places;
  };
  int size = model.shape.layers;
  while (10 * places_with(size) > 11 * model.shape.layers) --size;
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
