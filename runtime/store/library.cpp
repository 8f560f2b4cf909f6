#include "runtime/store/library.h"

#include "runtime/adapter/check.h"
#include "runtime/common/error.h"
#include "runtime/common/sha256.h"
#include "runtime/source/source.h"

namespace troupe {
namespace {

std::string hash_of_text(const AdapterContent& content) {
  std::string hashes;
  for (const auto& [name, bytes] : content.text_files()) hashes += sha256_hex(name) + sha256_hex(bytes);
  return hashes.empty() ? "" : sha256_hex(hashes);
}

ContentFacts facts_of(const AdapterContent& content, const Architecture& architecture) {
  const AdapterSummary summary = check_adapter(content, architecture);
  return {summary.vocab, hash_of_text(content), summary.load_bytes};
}

}  // namespace

Library::Library(const std::filesystem::path& folder, Architecture architecture, ModelText base_text,
                 ImporterOptions options, const StoreOptions& store_options)
    : architecture_(std::move(architecture)),
      base_text_(std::move(base_text)),
      store_(folder, store_options),
      importer_(architecture_, std::move(options)) {}

StagedContent Library::stage(Imported imported) {
  const AdapterContent& content = imported.content;
  // A tokenizer or a template that can't be read is refused now, not at the first request.
  if (!content.text_files().empty()) base_text_.overlaid_with(content.text_files());
  ContentFacts facts = facts_of(content, architecture_);
  return {store_.put(content.bytes()), std::move(facts), std::move(imported.source),
          std::move(imported.warnings)};
}

StagedContent Library::stage_source(const std::string& source, const SourceAccess& access) {
  return stage(importer_.import_source(source, access));
}

StagedContent Library::stage_files(std::map<std::string, SharedBytes> files) {
  return stage(importer_.import_files(std::move(files)));
}

StagedContent Library::stage_copy(const std::string& name, int64_t version) {
  const std::string content = store_.version(name, version).content;
  return {store_.lease(content), examine(content), fmt::format("{}@{}", name, version)};
}

StagedContent Library::stage_blend(const std::vector<BlendIngredient>& ingredients, const std::string& method,
                                   float density, const std::string& majority_sign) {
  const BlendOptions options{parse_blend_strategy(method), density, parse_majority_sign(majority_sign)};
  size_t bytes = 0;
  for (const BlendIngredient& part : ingredients) bytes += part.content->bytes;
  const ImportTurn turn = importer_.begin_blend(bytes);

  std::vector<BlendPart> parts;
  std::string recipe;
  for (const auto& [name, weight, lease] : ingredients) {
    recipe += fmt::format("{}{} × {}", parts.empty() ? "" : ", ", weight, name);
    parts.push_back({AdapterContent(store_.read(lease->content)), weight});
  }
  return stage(
      {blend_adapters(parts, options, architecture_), fmt::format("{} blend of {}", method, recipe)});
}

StagedContent Library::stage_first_use(const std::string& name, const std::string& source) {
  const std::string found = importer_.find_by_name(name).value_or(source);
  if (found.empty()) fail(ErrorKind::not_found, "there is no model or adapter named '{}'", name);
  check_adapter_name(name);
  const auto import = [&] { return stage_source(found, {.confined = true}); };
  return is_remote_source(found) ? first_uses_.unless_refused(found, import) : import();
}

ContentFacts Library::examine(const std::string& content) const {
  return facts_of(AdapterContent(store_.read(content)), architecture_);
}

}  // namespace troupe
