// Troupe's own routes for adapters: versions, uploads and blends.

#include <fmt/core.h>

#include "cluster/http/route.h"
#include "cluster/http/routes/inputs.h"

namespace troupe::http {
namespace {

Json adapter_json(const client::Adapter& adapter) {
  return {{"name", adapter.name},     {"version", adapter.version}, {"fingerprint", adapter.fingerprint},
          {"source", adapter.source}, {"bytes", adapter.bytes},     {"created", adapter.created}};
}

// The name, once it is known that the caller may use it.
std::string permitted_name(Call& call, std::string name) {
  call.require_use(name, "name");
  call.log["model"] = excerpt(name);
  return name;
}

client::Callback<client::Adapter> reply_with_adapter(Call& call) {
  return call.then<client::Adapter>([&call](client::Adapter& adapter) {
    Json reply = adapter_json(adapter);
    reply["warnings"] = adapter.warnings;
    call.log["fingerprint"] = adapter.fingerprint;
    call.reply(reply);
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
                             .files = std::move(call.files),
                             .replace = fields.flag("replace"),
                             .confined = true};
  if (auto blend = fields.object("blend")) adapter.blend = read_blend(call, *blend);
  fields.refuse_unknown();
  if (!adapter.source.empty() + !adapter.files.empty() + adapter.blend.has_value() != 1) {
    fields.refuse("source", "or blend or uploaded files: exactly one of them is needed");
  }
  call.cluster().add_adapter(std::move(adapter), reply_with_adapter(call));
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

void reply_with_page(Call& call, const std::shared_ptr<Json>& adapters, bool more) {
  constexpr size_t kAdapterBytes = 200;
  call.run_sized(adapters->size() * kAdapterBytes, [&call, adapters, more] {
    const Json next = more ? adapters->back()["name"] : Json();
    call.reply({{"next", next}, {"adapters", std::move(*adapters)}});
  });
}

// Reads on past the names that the caller may not see, so that `next` gives none of them away.
void list_adapters_from(Call& call, const client::AdapterQuery& query, const std::shared_ptr<Json>& found) {
  call.cluster().list_adapters(
      query, call.then<client::AdapterPage>([&call, query, found](client::AdapterPage& page) {
        for (const client::Adapter& adapter : page.adapters) {
          if (!call.may_use(adapter.name)) continue;
          if (std::ssize(*found) == query.limit) return reply_with_page(call, found, true);
          found->push_back(adapter_json(adapter));
        }
        if (page.next.empty()) return reply_with_page(call, found, false);
        list_adapters_from(call, {page.next, query.limit}, found);
      }));
}

void list_adapters(Call& call, Fields& fields) {
  const client::AdapterQuery query{fields.text("after").value_or(""),
                                   fields.integer("limit", 1, 10000).value_or(1000)};
  fields.refuse_unknown();
  list_adapters_from(call, query, std::make_shared<Json>(Json::array()));
}

void show_adapter(Call& call, Fields& fields) {
  fields.refuse_unknown();
  call.cluster().adapter_history(
      permitted_name(call, call.path.at("name")),
      call.then<client::AdapterHistory>([&call](client::AdapterHistory& history) {
        Json versions = Json::array();
        for (const client::Adapter& version : history.versions) versions.push_back(adapter_json(version));
        call.reply({{"name", call.path.at("name")}, {"current", history.current}, {"versions", versions}});
      }));
}

}  // namespace

std::vector<Route> adapter_routes() {
  return {{"GET", "/v1/adapters", Access::read, list_adapters, openai_error},
          {"POST", "/v1/adapters", Access::admin, add_adapter, openai_error, true},
          {"POST", "/v1/adapters/{name}/rollback", Access::admin, roll_back_adapter, openai_error},
          {"GET", "/v1/adapters/{name}", Access::read, show_adapter, openai_error},
          {"DELETE", "/v1/adapters/{name}", Access::admin, remove_adapter, openai_error}};
}

}  // namespace troupe::http
