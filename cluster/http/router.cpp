#include "cluster/http/router.h"

#include <fmt/format.h>
#include "runtime/common/spool.h"

namespace troupe::http {
namespace {

// Of an upload, only the latest bytes stay in memory.
struct Body {
  static constexpr size_t kPieceBytes = 4 << 20;

  void spool_latest() {
    earlier.append(latest);
    latest.clear();
  }
  SharedBytes take() {
    if (latest.size() == size) return SharedBytes(std::move(latest));
    spool_latest();
    return earlier.take();
  }

  Spool earlier;
  std::string latest;
  size_t size = 0;
};

const Route& find_route(Call& call, std::string_view path) {
  std::string_view method = call.exchange().head().method;
  if (method == "HEAD") method = "GET";
  std::set<std::string_view> methods;
  for (const Route& route : all_routes()) {
    auto parameters = match_path(route.path, path);
    if (!parameters) continue;
    methods.insert(route.method);
    call.error_format = route.error_format;
    if (route.method != method) continue;
    call.path = std::move(*parameters);
    return route;
  }
  if (methods.empty())
    throw Problem(404, fmt::format("there is no route {}; see /openapi.json", excerpt(path)));
  call.exchange().add_header("Allow", fmt::format("{}", fmt::join(methods, ", ")));
  throw Problem(405, fmt::format("{} takes {}", excerpt(path), fmt::join(methods, " or ")));
}

void answer_preflight(Exchange& exchange) {
  exchange.add_header("Access-Control-Allow-Methods", "GET, POST, DELETE");
  exchange.add_header("Access-Control-Allow-Headers",
                      exchange.head().header("access-control-request-headers"));
  exchange.add_header("Access-Control-Max-Age", "600");
  exchange.reply(200, "text/plain", "");
}

// Returns the fields, and gives the call the files.
Json read_form(Call& call, std::string_view content_type, const SharedBytes& body) {
  Json fields = Json::object();
  for (const FormPart& part : parse_multipart(content_type, body.view)) {
    if (part.filename.empty()) {
      fields[std::string(part.name)] = part.content;
    } else {
      call.files.push_back({std::string(part.filename), part.content, body.owner});
    }
  }
  return fields;
}

// Puts the base's first name in place of its others, so that no route needs to know those.
void use_first_name(const Call& call, std::string& model) {
  if (std::ranges::count(call.options->other_names, model)) model = call.services->base;
}

void handle_body(Call& call, const Route& route, std::string_view form_type, const SharedBytes& body) {
  Json object = !form_type.empty()  ? read_form(call, form_type, body)
                : body.view.empty() ? Json::object()
                                    : parse_json(body.view, "the request's body");
  if (const auto model = object.find("model"); model != object.end() && model->is_string())
    use_first_name(call, model->get_ref<std::string&>());
  Fields fields(object, "", !form_type.empty());
  route.handle(call, fields);
}

}  // namespace

const std::vector<Route>& all_routes() {
  static const std::vector<Route> routes = [] {
    std::vector<Route> all;
    for (const auto list :
         {openai_routes, responses_routes, anthropic_routes, vllm_routes, trainer_routes, token_routes,
          pooling_routes, lorax_routes, triton_routes, adapter_routes, tenant_routes, monitoring_routes}) {
      std::ranges::copy(list(), std::back_inserter(all));
    }
    return all;
  }();
  return routes;
}

void Router::configure(const Options& options) {
  memory_->set_limit(std::max(kUsualMemoryLimit, 4 * options.limits.body_bytes));
  uploads_->set_limit(std::max(Limits().upload_bytes, options.limits.upload_bytes));
  keys_->declare(options.tenants);
  const std::lock_guard lock(mutex_);
  options_ = std::make_shared<const Options>(options);
}

std::shared_ptr<const Options> Router::options() const {
  const std::lock_guard lock(mutex_);
  return options_;
}

void Router::handle(const std::shared_ptr<Exchange>& exchange) {
  const auto call = std::make_shared<Call>(exchange, openai_error, memory_, uploads_);
  call->services = services_;
  exchange->on_close([call](bool replied) { call->close(replied); });
  exchange->on_cut([call](const std::string& cause) { call->cut({503, cause}); });
  call->run([&] { dispatch(*call); });
}

void Router::dispatch(Call& call) {
  Exchange& exchange = call.exchange();
  const RequestHead& head = exchange.head();
  if (const std::string_view origin = head.header("origin"); shares_with(*options(), origin)) {
    exchange.add_header("Access-Control-Allow-Origin", origin);
    exchange.add_header("Vary", "Origin");
    exchange.add_header("Access-Control-Expose-Headers", "X-Troupe-Warning");
    if (head.method == "OPTIONS") return answer_preflight(exchange);
  }

  Url url = parse_url(head.target);
  if (const std::string root = options()->root_path; url.path.starts_with(root + '/'))
    url.path.erase(0, root.size());
  const Route& route = find_route(call, url.path);
  call.log["route"] = route.path;
  if (!call.services) throw Problem(503, "the server is starting");
  if (route.access == Access::open) return enter(call, route, url, {});
  identify(call, [this, &call, &route, url](const KeyRing::Match& match) { enter(call, route, url, match); });
}

void Router::identify(Call& call, const std::function<void(const KeyRing::Match&)>& next) const {
  const auto find = [this, &call] { return keys_->find(key_of(call.exchange().head()), Clock::now()); };
  if (const KeyRing::Match match = find(); match.copy == KeyRing::Match::Copy::good) return next(match);
  call.services->key_renewals->ask(call.then<client::Done>([find, next](client::Done&) { next(find()); }));
}

void Router::enter(Call& call, const Route& route, const Url& url, const KeyRing::Match& match) {
  const auto options = call.options = this->options();
  call.act_for(admit(call.exchange().head(), route.access, match, *options));
  if (call.path.contains("model")) use_first_name(call, call.path.at("model"));
  // A probe is answered whoever holds the connections.
  if (route.access != Access::open && !call.exchange().take_seat(call.share())) {
    throw Problem(503, fmt::format("the server has its limit of {} connections open (limits.connections)",
                                   options->limits.connections));
  }
  if (route.access == Access::metered) {
    call.traffic.emplace();
    call.spend_tokens_if_any_left(0);
    call.spend_request();
  }

  if (route.method == "POST") return read_body(call, route, options->limits);
  const Json query = Json::object_t(url.query.begin(), url.query.end());
  Fields fields(query, "", true);
  route.handle(call, fields);
}

void Router::read_body(Call& call, const Route& route, const Limits& limits) const {
  Exchange& exchange = call.exchange();
  const std::string_view content_type = exchange.head().header("content-type");
  const bool upload = route.takes_upload && is_multipart(content_type);
  const auto check_size = [upload, limit = upload ? limits.upload_bytes : limits.body_bytes](uint64_t bytes) {
    if (bytes <= limit) return;
    throw Problem(413, fmt::format("the request's body is longer than {} bytes (limits.{})", limit,
                                   upload ? "upload" : "body"));
  };
  const uint64_t announced = exchange.head().content_length.value_or(0);
  check_size(announced);
  if (const auto coding = exchange.head().header("content-encoding");
      !coding.empty() && coding != "identity") {
    throw Problem(415, "Content-Encoding is not supported; send the body uncompressed");
  }

  const auto body = std::make_shared<Body>();
  const auto append = [&call, body, upload, check_size](std::string_view piece) {
    call.run([&] {
      check_size(body->size += piece.size());
      upload ? call.hold_upload(piece.size()) : call.hold(piece.size());
      body->latest += piece;
      if (upload && body->latest.size() >= Body::kPieceBytes)
        call.run_between_pieces(body->latest.size(), [body] { body->spool_latest(); });
    });
  };
  const auto handle = [&call, &route, body, form_type = upload ? content_type : ""] {
    call.run_sized(body->size,
                   [&call, &route, body, form_type] { handle_body(call, route, form_type, body->take()); });
  };
  // A body may take minutes, and a key that has been taken away meanwhile must change nothing.
  const auto admit_again = [this, &call, &route, handle](const KeyRing::Match& match) {
    call.act_for(admit(call.exchange().head(), route.access, match, *options()));
    handle();
  };
  exchange.read_body(append, [this, &call, &route, handle, admit_again] {
    call.run([&] { route.access >= Access::admin ? identify(call, admit_again) : handle(); });
  });
}

}  // namespace troupe::http
