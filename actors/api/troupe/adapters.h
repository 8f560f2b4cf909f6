#pragma once

// Naming, adding and describing models. The order of each struct's fields is that of schema/client.capnp.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace troupe::client {

// The base model or an adapter. NAME@3 means version 3 of an adapter, unless that whole string is itself a
// name, a folder or a source.
struct Model {
  std::string name;  // empty, or the base's name: the base model
  // If no adapter and no folder in adapter_dirs has that name: where to get the adapter that then takes it. A
  // path must lie within adapter_dirs.
  std::string source;
};

struct BlendPart {
  Model model;
  float weight = 1;
};

// A weighted combination of adapters, as PEFT's add_weighted_adapter makes it.
struct Blend {
  std::vector<BlendPart> parts;
  std::string method = "linear";        // or ties, dare_linear, dare_ties
  float density = 1;                    // the share of values that TIES and DARE keep
  std::string majority_sign = "total";  // or frequency; for TIES
};

struct File {
  std::string name;  // such as adapter_config.json
  std::string bytes;
};

// A file that lies in memory already, or is mapped, for as long as `owner` lives.
struct FileView {
  std::string name;
  std::string_view bytes;
  std::shared_ptr<const void> owner;
};

// Registers an adapter from exactly one of `source`, `files` and `blend`.
struct NewAdapter {
  std::string name;
  std::string source;       // a folder on the head's machine, hf://... or s3://...
  std::vector<File> files;  // an upload; see read_adapter_folder
  std::optional<Blend> blend;
  bool replace = false;   // without it, a taken name is a conflict
  bool confined = false;  // for a source from an untrusted caller: a path must lie within adapter_dirs
  bool stage = false;     // stores the next version, and leaves the live ones as they are
  std::string note;
};

// One version of a name.
struct Adapter {
  std::string name;
  int version = 0;          // counts from 1
  std::string fingerprint;  // the hash of its content
  std::string source;
  uint64_t bytes = 0;
  int64_t created = 0;                // Unix time
  std::vector<std::string> warnings;  // only in the answer to add_adapter
  std::string note;
  double traffic = 1;  // its share of the name's requests; 0 if it is staged or past
};

struct AdapterQuery {
  std::string after;  // only names that sort after this one
  int limit = 1000;   // at most 10,000
};

struct AdapterPage {
  std::vector<Adapter> adapters;  // the current version of each name, sorted by name
  std::string next;               // the `after` of the next page; empty on the last
};

struct AdapterHistory {
  std::vector<Adapter> versions;  // oldest first
  int current = 0;
};

struct VersionWeight {
  int version = 0;
  double weight = 1;
};

struct ModelInfo {
  std::string name;
  std::string base;                // the base model's name
  std::string family;              // config.json's model_type
  std::string fingerprint;         // as in Start
  std::optional<Adapter> adapter;  // absent for the base model
  int max_context = 0;
  int vocab = 0;
  std::vector<int32_t> stop_token_ids;
  bool has_chat_template = false;
  // The sampling fields of generation_config.json, as a JSON object. Requests take no defaults from it.
  std::string generation_config;
};

}  // namespace troupe::client
