#pragma once

#include "actors/head/publisher.h"
#include "actors/system/single_flight.h"
#include "actors/tenancy/rights.h"

namespace troupe {

// Finds what a request names: a name's live versions, one of its versions, a source or a blend. What is
// missing it imports. Part of the store's actor.
class Resolver {
 public:
  Resolver(const Actor& owner, Library& library, Publisher& publisher);

  // It reads the catalogue in the turn in which it answers, so that an old answer can't follow the news of a
  // later change.
  void resolve(const ErrandPointer& errand, const client::Model& model, const Callback<wire::Versions>& done);
  void examine(const ErrandPointer& errand, const std::string& content, Callback<Done> done);
  // Finds the parts one after another, then blends them unless that has been done.
  void blend(const ErrandPointer& errand, const client::Blend& recipe, const Callback<StagedContent>& done,
             std::vector<BlendIngredient> parts = {});

  // Separate threads, so that a slow download holds up neither a change nor a worker's fetch.
  FairThreads importers;
  FairThreads readers;

 private:
  struct KeptBlend {
    StagedContent staged;
    Instant used;
  };

  void resolve_name(const ErrandPointer& errand, const client::Model& model,
                    const Callback<wire::Versions>& done);
  void resolve_pin(const ErrandPointer& errand, const PinnedVersion& pin,
                   const Callback<wire::Versions>& done);
  void describe(const ErrandPointer& errand, const std::vector<StoredVersion>& versions, const Task& again,
                const Callback<wire::Versions>& done);
  void import_on_first_use(const ErrandPointer& errand, const client::Model& model, Callback<Done> done);
  void forget_old_blends();

  const Actor& owner_;
  Library& library_;
  Publisher& publisher_;
  Lru<KeptBlend> blends_{256};
  SingleFlight<Done> examining_;
  SingleFlight<Done> importing_;
  SingleFlight<StagedContent> blending_;
};

}  // namespace troupe
