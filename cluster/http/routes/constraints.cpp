#include "cluster/http/routes/constraints.h"

#include <fmt/core.h>

namespace troupe::http {
namespace {

using client::ConstraintKind;

constexpr size_t kMaxListedChoices = 16384;

client::Constraint& constrain(Fields& fields, std::string_view name, ConstraintKind kind,
                              client::Request& request) {
  if (request.constraint) fields.refuse(name, "can't be given together with " + request.constraint->field);
  return request.constraint.emplace(client::Constraint{.kind = kind, .field = fields.path_of(name)});
}

// As an object, or as its JSON text.
std::string document_in(Fields& fields, std::string_view name) {
  const Json* value = fields.find(name);
  if (!value) fields.refuse(name, "is needed");
  return value->is_string() ? value->get<std::string>() : dump(*value);
}

void read_vllm_kinds(Fields& fields, const std::string& prefix, client::Request& request) {
  for (const auto& [key, kind] : {std::pair("json", ConstraintKind::json_schema),
                                  {"regex", ConstraintKind::regex},
                                  {"grammar", ConstraintKind::grammar}}) {
    const std::string name = prefix + key;
    if (!fields.find(name)) continue;
    constrain(fields, name, kind, request).text =
        kind == ConstraintKind::json_schema ? document_in(fields, name) : fields.text(name).value_or("");
  }
  if (const std::string name = prefix + "choice"; fields.find(name))
    constrain(fields, name, ConstraintKind::choice, request).choices =
        fields.texts(name, kMaxListedChoices, Fields::kAnySize);
  if (fields.find("structural_tag"))
    constrain(fields, "structural_tag", ConstraintKind::structural_tag, request).text =
        document_in(fields, "structural_tag");
}

void read_whitespace(Fields& fields, const std::string& pattern_name, client::Request& request) {
  const std::optional<std::string> pattern = fields.text(pattern_name);
  if (!pattern) return;
  const ConstraintKind kind = request.constraint ? request.constraint->kind : ConstraintKind::regex;
  if (kind == ConstraintKind::regex || kind == ConstraintKind::choice || kind == ConstraintKind::grammar)
    fields.refuse(pattern_name, "needs a schema to apply to");
  if (request.constraint->fixed_whitespace)
    fields.refuse(pattern_name, "can't be given together with disable_any_whitespace");
  request.constraint->whitespace_pattern = "(" + *pattern + ")";  // an empty one means no white space
}

}  // namespace

void read_vllm_constraint(Fields& fields, client::Request& request) {
  read_vllm_kinds(fields, "guided_", request);
  if (auto options = fields.object("structured_outputs")) {
    read_vllm_kinds(*options, "", request);
    if (options->flag("json_object"))
      constrain(*options, "json_object", ConstraintKind::json_object, request);
    if (!request.constraint)
      fields.refuse("structured_outputs",
                    "needs one of json, json_object, regex, choice, grammar and structural_tag");
    request.constraint->fixed_whitespace = options->flag("disable_any_whitespace");
    read_whitespace(*options, "whitespace_pattern", request);
    // We always do what these ask.
    options->flag("disable_additional_properties");
    options->flag("disable_fallback");
    options->refuse_unknown();
  }
  read_whitespace(fields, "guided_whitespace_pattern", request);
  fields.one_of("guided_decoding_backend", {"auto", "xgrammar"});
}

void read_format(Fields& fields, std::string_view name, client::Request& request) {
  auto format = fields.object(name);
  if (!format) return;
  const auto type = format->one_of("type", {"text", "json_object", "json_schema", "structural_tag"});
  if (!type) format->refuse("type", "is needed");
  if (type == "structural_tag") {
    constrain(fields, name, ConstraintKind::structural_tag, request).text = dump(format->json());
    return;
  }
  if (type != "text") {
    std::optional<Fields> nested = format->object("json_schema");
    Fields& holder = nested ? *nested : *format;
    const bool has_schema = type == "json_schema" || holder.find("schema");
    constrain(fields, name, has_schema ? ConstraintKind::json_schema : ConstraintKind::json_object, request)
        .text = has_schema ? document_in(holder, "schema") : "";
    // A schema binds whether or not it is strict, and its labels can't change an answer.
    holder.flag("strict");
    holder.text("name");
    holder.text("description");
    holder.refuse_unknown();
  }
  format->refuse_unknown();
}

void read_tgi_grammar(Fields& parameters, client::Request& request) {
  auto grammar = parameters.object("grammar");
  if (!grammar) return;
  const auto type = grammar->one_of("type", {"json", "json_object", "json_schema", "regex"});
  if (!type) grammar->refuse("type", "is needed");
  client::Constraint& constraint = constrain(
      parameters, "grammar", type == "regex" ? ConstraintKind::regex : ConstraintKind::json_schema, request);
  const Json* value = grammar->find("value");
  const bool named = type == "json_schema" && value && value->contains("schema");
  constraint.text = named ? dump(value->at("schema")) : document_in(*grammar, "value");
  grammar->refuse_unknown();
}

}  // namespace troupe::http
