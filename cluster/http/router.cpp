#include "cluster/http/router.h"

#include <spdlog/spdlog.h>

namespace troupe::http {
namespace {

// Parsing more than this on the loop would hold up other connections' tokens.
constexpr size_t kMaxInlineBodyBytes = 32 << 10;
constexpr int kClientLeftStatus = 499;  // as nginx logs it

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

struct ParsedBody {
  Json fields = Json::object();
  std::vector<client::File> files;
  std::exception_ptr error;
};

ParsedBody parse_body(std::string_view text, std::string_view form_type) {
  ParsedBody body;
  try {
    if (!form_type.empty()) {
      for (const FormPart& part : parse_multipart(form_type, text)) {
        if (part.filename.empty()) {
          body.fields[std::string(part.name)] = part.content;
        } else {
          body.files.push_back({std::string(part.filename), std::string(part.content)});
        }
      }
    } else if (!text.empty()) {
      body.fields = parse_json(text, "the request's body");
    }
  } catch (const std::exception&) {
    body.error = std::current_exception();
  }
  return body;
}

void record(const Call& call, bool replied) {
  const Exchange& exchange = call.exchange();
  const int status = replied ? exchange.status() : kClientLeftStatus;
  const std::string route = call.log.value("route", "unknown");
  if (call.services) call.services->metrics.count_reply(route, status, call.tenant ? call.tenant->name : "");

  // Probes and scrapes come many times a second.
  const bool routine = exchange.head().method == "GET" && (status < 400 || status == 503);
  const auto level = routine ? spdlog::level::debug : spdlog::level::info;
  if (!spdlog::should_log(level)) return;
  Json line = {{"event", "request"},
               {"request_id", call.id()},
               {"method", exchange.head().method},
               {"status", status},
               {"duration_ms", (Clock::now() - call.began()) / std::chrono::milliseconds(1)}};
  line.update(call.log);
  spdlog::log(level, "{}", dump(line));
}

}  // namespace

const std::vector<Route>& all_routes() {
  static const std::vector<Route> routes = [] {
    std::vector<Route> all;
    for (const auto list :
         {openai_routes, vllm_routes, lorax_routes, triton_routes, adapter_routes, monitoring_routes}) {
      std::ranges::copy(list(), std::back_inserter(all));
    }
    return all;
  }();
  return routes;
}

void Router::handle(const std::shared_ptr<Exchange>& exchange) {
  const auto call = std::make_shared<Call>(exchange, openai_error);
  call->services = services_;
  exchange->on_close([call](bool replied) { record(*call, replied); });
  call->run([&] { dispatch(*call); });
}

void Router::dispatch(Call& call) {
  Exchange& exchange = call.exchange();
  const RequestHead& head = exchange.head();
  if (const std::string_view origin = head.header("origin"); gate_.shares_with(origin)) {
    exchange.add_header("Access-Control-Allow-Origin", origin);
    exchange.add_header("Vary", "Origin");
    if (head.method == "OPTIONS") return answer_preflight(exchange);
  }

  const Url url = parse_url(head.target);
  const Route& route = find_route(call, url.path);
  call.log["route"] = route.path;
  if (!call.services) throw Problem(503, "the server is starting");
  admit(call, route.access);
  if (route.method == "POST") return read_body(call, route);

  Json query = Json::object();
  for (const auto& [name, value] : url.query) query[name] = value;
  Fields fields(query, "", true);
  route.handle(call, fields);
}

void Router::admit(Call& call, Access access) {
  const Tenant& tenant = gate_.admit(call.exchange().head(), access);
  call.tenant = &tenant;
  if (!tenant.name.empty()) call.log["tenant"] = tenant.name;
  if (access != Access::metered) return;
  if (const auto seconds = gate_.charge(tenant, Clock::now())) {
    call.exchange().add_header("Retry-After", std::to_string(*seconds));
    throw Problem(429, fmt::format("this API key is limited to {} requests a minute; try again in {} s",
                                   tenant.requests_per_minute, *seconds));
  }
}

void Router::read_body(Call& call, const Route& route) const {
  Exchange& exchange = call.exchange();
  const std::string_view content_type = exchange.head().header("content-type");
  const bool upload = route.takes_upload && is_multipart(content_type);
  const auto check_size = [upload,
                           limit = upload ? limits_.upload_bytes : limits_.body_bytes](uint64_t bytes) {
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

  const auto text = std::make_shared<std::string>();
  if (upload) text->reserve(announced);
  const auto append = [&call, text, check_size](std::string_view piece) {
    call.run([&] {
      check_size(text->size() + piece.size());
      *text += piece;
    });
  };
  const auto deliver = call.on_loop<ParsedBody>([&call, &route, upload](ParsedBody& body) {
    if (body.error) std::rethrow_exception(body.error);
    call.files = std::move(body.files);
    Fields fields(body.fields, "", upload);
    route.handle(call, fields);
  });
  const Task parse = [text, deliver, form_type = std::string(upload ? content_type : "")] {
    deliver(parse_body(*text, form_type));
  };
  exchange.read_body(append, [&exchange, text, parse] {
    text->size() > kMaxInlineBodyBytes ? exchange.loop()->offload(parse) : parse();
  });
}

}  // namespace troupe::http
