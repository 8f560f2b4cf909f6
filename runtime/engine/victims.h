// Which request of the batch gives way. It is never the oldest, which therefore always finishes.
#pragma once

#include <span>

#include "runtime/engine/sequence.h"

namespace troupe {

enum class Shortage { places, pages };

// `batch` is oldest first.

// When a running request needs a page: the least urgent request of the tenant with the most pages for its
// weight. It is the oldest only if that runs alone.
Sequence& victim_for_growth(std::span<Sequence* const> batch);
// When a waiting request needs room: a less urgent request of its own tenant, or one of another tenant that
// would still hold as much for its weight after the exchange. Null if there is none.
Sequence* victim_for(const Sequence& waiting, Shortage shortage, std::span<Sequence* const> batch);
// The same within its own tenant, and only among those that hold as much as the waiting request needs.
Sequence* own_victim_for(const Sequence& waiting, Shortage shortage, std::span<Sequence* const> batch);
// Whether the tenant of `first` holds fewer pages for its weight than that of `second`.
bool holds_fewer_pages(const Sequence& first, const Sequence& second, std::span<Sequence* const> batch);

}  // namespace troupe
