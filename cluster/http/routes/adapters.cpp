// Troupe's own routes for adapters: versions, uploads and blends.

#include <fmt/core.h>

#include <charconv>

#include "cluster/http/documents.h"
#include "cluster/http/route.h"
#include "cluster/http/routes/inputs.h"

namespace troupe::http {
namespace {

// The name, once it is known that the caller may use it.
std::string permitted_name(Call& call, std::string name) {
  call.require_name(name, "name");
  call.log["model"] = excerpt(name);
  return name;
}

client::Callback<client::Adapter> reply_with_adapter(Call& call) {
  return call.then<client::Adapter>([&call](client::Adapter& adapter) {
    call.log["fingerprint"] = adapter.fingerprint;
    call.reply(added_json(adapter));
  });
}

client::Blend read_blend(const Call& call, Fields& fields) {
  client::Blend blend{
      .method =
          fields.one_of("method", {"linear", "cat", "ties", "dare_linear", "dare_ties"}).value_or("linear"),
      .density = static_cast<float>(fields.positive("density", 1).value_or(1)),
      .majority_sign = fields.one_of("majority_sign", {"total", "frequency"}).value_or("total")};
  for (Fields& part : fields.objects("parts", kMaxBlendedAdapters)) {
    const std::string name = part.nonempty_text("adapter");
    call.require_use(name, "blend");
    blend.parts.push_back({{name}, static_cast<float>(part.number("weight", -1e6, 1e6).value_or(1))});
    part.refuse_unknown();
  }
  if (blend.parts.empty()) fields.refuse("parts", "needs at least one adapter");
  fields.refuse_unknown();
  return blend;
}

void add_adapter(Call& call, Fields& fields) {
  client::NewAdapter adapter{.name = permitted_name(call, fields.nonempty_text("name")),
                             .source = fields.text("source", kMaxNameBytes).value_or(""),
                             .replace = fields.flag("replace"),
                             .confined = true,
                             .stage = fields.flag("stage"),
                             .note = fields.text("note").value_or("")};
  if (auto blend = fields.object("blend")) adapter.blend = read_blend(call, *blend);
  fields.refuse_unknown();
  if (!adapter.source.empty() + !call.files.empty() + adapter.blend.has_value() != 1) {
    fields.refuse("source", "or blend or uploaded files: exactly one of them is needed");
  }
  call.commit();
  call.cluster().upload_adapter(std::move(adapter), std::move(call.files), reply_with_adapter(call));
}

void roll_back_adapter(Call& call, Fields& fields) {
  const int version = fields.integer("version", 1).value_or(0);
  fields.refuse_unknown();
  call.cluster().roll_back_adapter(permitted_name(call, call.path.at("name")), version,
                                   reply_with_adapter(call));
}

void remove_adapter(Call& call, Fields& fields) {
  fields.refuse_unknown();
  call.cluster().remove_adapter(permitted_name(call, call.path.at("name")),
                                call.then<client::Done>([&call](client::Done&) {
                                  call.reply({{"name", call.path.at("name")}, {"deleted", true}});
                                }));
}

void list_adapters(Call& call, Fields& fields) {
  const client::AdapterQuery query{fields.text("after", kMaxNameBytes).value_or(""),
                                   fields.integer("limit", 1, 10000).value_or(1000)};
  fields.refuse_unknown();
  call.cluster().list_adapters(query, call.then<client::AdapterPage>([&call](client::AdapterPage& page) {
    constexpr size_t kAdapterBytes = 250;
    const size_t bytes = page.adapters.size() * kAdapterBytes;
    call.hold(bytes);
    call.run_sized(bytes, [&call, page = std::move(page)] { call.reply(page_json(page)); });
  }));
}

client::Callback<client::AdapterHistory> reply_with_history(Call& call) {
  return call.then<client::AdapterHistory>(
      [&call](client::AdapterHistory& history) { call.reply(history_json(call.path.at("name"), history)); });
}

void show_adapter(Call& call, Fields& fields) {
  fields.refuse_unknown();
  call.cluster().adapter_history(permitted_name(call, call.path.at("name")), reply_with_history(call));
}

void split_traffic(Call& call, Fields& fields) {
  auto given = fields.object("weights");
  if (!given) fields.refuse("weights", R"(is needed, such as {"2": 90, "3": 10})");
  fields.refuse_unknown();
  std::vector<client::VersionWeight> weights;
  for (const auto& item : given->json().items()) {
    const std::string& key = item.key();
    int version = 0;
    if (std::from_chars(key.data(), key.data() + key.size(), version).ptr != key.data() + key.size() ||
        version < 1)
      fields.refuse("weights", fmt::format("has the key '{}', which is not a version", excerpt(key)));
    weights.push_back({version, given->number(key, 0, 1e9).value_or(0)});
  }
  call.cluster().split_traffic(permitted_name(call, call.path.at("name")), std::move(weights),
                               reply_with_history(call));
}

void annotate_adapter(Call& call, Fields& fields) {
  const std::optional<int> version = fields.integer("version", 1);
  std::optional<std::string> note = fields.text("note");
  if (!version || !note) fields.refuse(version ? "note" : "version", "is needed");
  fields.refuse_unknown();
  call.cluster().annotate_adapter(permitted_name(call, call.path.at("name")), *version, std::move(*note),
                                  reply_with_adapter(call));
}

}  // namespace

std::vector<Route> adapter_routes() {
  return {{"GET", "/v1/adapters", Access::read, list_adapters, openai_error},
          {"POST", "/v1/adapters", Access::admin, add_adapter, openai_error, true},
          {"POST", "/v1/adapters/{name}/rollback", Access::admin, roll_back_adapter, openai_error},
          {"POST", "/v1/adapters/{name}/traffic", Access::admin, split_traffic, openai_error},
          {"POST", "/v1/adapters/{name}/note", Access::admin, annotate_adapter, openai_error},
          {"GET", "/v1/adapters/{name}", Access::read, show_adapter, openai_error},
          {"DELETE", "/v1/adapters/{name}", Access::admin, remove_adapter, openai_error}};
}

}  // namespace troupe::http
