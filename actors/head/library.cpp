#include "actors/head/library.h"

#include "actors/protocol/codec.h"
#include "runtime/adapter/blend.h"
#include "runtime/adapter/check.h"
#include "runtime/common/error.h"
#include "runtime/common/sha256.h"

namespace troupe {
namespace {

std::string text_files_of(const AdapterContent& content) {
  wire::Files files;
  for (const auto& [name, bytes] : content.text_files()) files.files.push_back({name, bytes});
  return wire::encode(files);
}

ContentFacts facts_of(const AdapterContent& content, const Architecture& architecture) {
  const AdapterSummary summary = check_adapter(content, architecture);
  return {summary.vocab, content.text_files().empty() ? "" : sha256_hex(text_files_of(content)),
          summary.load_bytes};
}

}  // namespace

Library::Library(const std::filesystem::path& folder, Architecture architecture, ModelText base_text,
                 ImporterOptions options)
    : architecture_(std::move(architecture)),
      base_text_(std::move(base_text)),
      store_(folder),
      importer_(architecture_, std::move(options)) {}

StagedContent Library::stage(Imported imported) {
  const AdapterContent content(std::move(imported.content));
  // A tokenizer or a template that can't be read is refused now, not at the first request.
  if (!content.text_files().empty()) base_text_.overlaid_with(content.text_files());
  ContentFacts facts = facts_of(content, architecture_);
  return {store_.put(content.bytes()), std::move(facts), std::move(imported.source),
          std::move(imported.warnings)};
}

StagedContent Library::stage_source(const std::string& source, PathAccess access) {
  return stage(importer_.import_source(source, access));
}

StagedContent Library::stage_files(const std::map<std::string, std::string>& files) {
  return stage(importer_.import_files(files));
}

StagedContent Library::stage_blend(const client::Blend& blend, const std::vector<ContentLease>& contents) {
  const BlendOptions options{parse_blend_strategy(blend.method), blend.density,
                             parse_majority_sign(blend.majority_sign)};
  size_t bytes = 0;
  for (const ContentLease& part : contents) bytes += part->bytes;
  const ImportTurn turn = importer_.begin_blend(bytes);

  std::vector<BlendPart> parts;
  std::string recipe;
  for (size_t i = 0; i < contents.size(); ++i) {
    parts.push_back({AdapterContent(store_.read(contents[i]->content)), blend.parts[i].weight});
    recipe += fmt::format("{}{} × {}", i == 0 ? "" : ", ", blend.parts[i].weight, blend.parts[i].model.name);
  }
  return stage({std::string(blend_adapters(parts, options, architecture_).bytes()),
                fmt::format("{} blend of {}", blend.method, recipe)});
}

StagedContent Library::stage_first_use(const client::Model& model) {
  const std::string source = importer_.find_by_name(model.name).value_or(model.source);
  if (source.empty()) fail(ErrorKind::not_found, "there is no model or adapter named '{}'", model.name);
  check_adapter_name(model.name);
  return stage_source(source, PathAccess::adapter_dirs);
}

ContentFacts Library::examine(const std::string& content) const {
  return facts_of(AdapterContent(store_.read(content)), architecture_);
}

std::string Library::read(const std::string& content, bool text_only) const {
  std::string bytes = store_.read(content);
  if (text_only) return text_files_of(AdapterContent(std::move(bytes)));
  return bytes;
}

}  // namespace troupe
