// Which request of the batch gives way. It is never the oldest, which therefore always finishes.
#pragma once

#include <span>

#include "runtime/engine/sequence.h"

namespace troupe {

enum class Shortage { places, pages };

// Both take the batch, oldest first.
// When a running request needs a page: the least urgent of the tenant with the most pages for its weight.
// The oldest only if it is alone.
Sequence& victim_for_growth(std::span<Sequence* const> batch);
// For a waiting request: one of a tenant that would still have as much for its weight after the exchange, or
// else one of its own tenant's with a higher priority number. Null if there is none.
Sequence* victim_for(const Sequence& waiting, Shortage shortage, std::span<Sequence* const> batch);

// Only the latter, and only one that holds as much as the waiting request needs.
Sequence* own_victim_for(const Sequence& waiting, Shortage shortage, std::span<Sequence* const> batch);
// Compares their tenants, for their weights.
bool holds_fewer_pages(const Sequence& first, const Sequence& second, std::span<Sequence* const> batch);

}  // namespace troupe
