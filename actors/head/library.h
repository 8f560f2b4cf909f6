#pragma once

#include "actors/protocol/messages.h"
#include "runtime/store/importer.h"
#include "runtime/store/store.h"
#include "runtime/text/model_text.h"

namespace troupe {

// What fronts and caches need to know of a content, which only reading it tells.
struct ContentFacts {
  int vocab = 0;
  std::string text;  // as in wire::Version
  uint64_t load_bytes = 0;
};

// Content that is checked and on disk, and may not have a name yet.
struct StagedContent {
  ContentLease lease;
  ContentFacts facts;
  std::string source;
  std::vector<std::string> warnings;
};

// The store actor's work that blocks. Any thread may call it.
class Library {
 public:
  Library(const std::filesystem::path& folder, Architecture architecture, ModelText base_text,
          ImporterOptions options);

  Store& store() { return store_; }

  StagedContent stage_source(const std::string& source, PathAccess access);
  StagedContent stage_files(const std::map<std::string, std::string>& files);
  // `contents` has one for each of the blend's parts.
  StagedContent stage_blend(const client::Blend& blend, const std::vector<ContentLease>& contents);
  // Of a name that is not registered: from adapter_dirs, or else from its source. Throws not_found.
  StagedContent stage_first_use(const client::Model& model);

  ContentFacts examine(const std::string& content) const;
  // The content's bytes or, as wire::Files, its text files.
  std::string read(const std::string& content, bool text_only) const;

 private:
  StagedContent stage(Imported imported);

  Architecture architecture_;
  ModelText base_text_;
  Store store_;
  Importer importer_;
};

}  // namespace troupe
