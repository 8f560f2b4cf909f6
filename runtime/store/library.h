#pragma once

#include "runtime/adapter/blend.h"
#include "runtime/store/importer.h"
#include "runtime/store/recent_refusals.h"
#include "runtime/store/store.h"
#include "runtime/text/model_text.h"

namespace troupe {

// What fronts and caches need to know of a content, which only reading it tells.
struct ContentFacts {
  int vocab = 0;
  std::string text;  // the hash of its text files; empty if it has none
  uint64_t load_bytes = 0;
};

// Content that is checked and on disk, and may not have a name yet.
struct StagedContent {
  ContentLease lease;
  ContentFacts facts;
  std::string source;
  std::vector<std::string> warnings;
};

struct BlendIngredient {
  std::string name;
  float weight = 1;
  ContentLease content;
};

// Brings adapters into a store, checked against the base, and examines those that are there. It blocks. Any
// thread may call it.
class Library {
 public:
  Library(const std::filesystem::path& folder, Architecture architecture, ModelText base_text,
          ImporterOptions options, const StoreOptions& store_options = {});

  Store& store() { return store_; }
  Importer& importer() { return importer_; }

  StagedContent stage_source(const std::string& source, const SourceAccess& access);
  StagedContent stage_files(std::map<std::string, SharedBytes> files);
  // Stages a kept version's content again, for another name or a later version.
  StagedContent stage_copy(const std::string& name, int64_t version);
  StagedContent stage_blend(const std::vector<BlendIngredient>& ingredients, const std::string& method,
                            float density, const std::string& majority_sign);
  // For a request that names an unregistered adapter. Looks in adapter_dirs, and then at `source` unless that
  // is empty. Throws not_found.
  StagedContent stage_first_use(const std::string& name, const std::string& source);

  ContentFacts examine(const std::string& content) const;

 private:
  StagedContent stage(Imported imported);

  Architecture architecture_;
  ModelText base_text_;
  Store store_;
  Importer importer_;
  RecentRefusals first_uses_;
};

}  // namespace troupe
