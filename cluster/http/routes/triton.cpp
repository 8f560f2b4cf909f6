// The generate extension of Triton's HTTP protocol, as its vLLM backend fills it in.

#include <fmt/core.h>

#include "cluster/http/route.h"
#include "cluster/http/routes/inputs.h"

namespace troupe::http {
namespace {

ErrorReply triton_error(const Problem& problem) {
  return {problem.status,
          {{"error", naming_field(problem.field == "prompt" ? "text_input" : problem.field, problem)}}};
}

// The model in the URL exists, so an unknown adapter is a bad parameter.
ErrorReply triton_lora_error(const Problem& problem) {
  if (problem.field != "model") return triton_error(problem);
  return triton_error({problem.status == 404 ? 400 : problem.status, problem.what(), "lora_name"});
}

// A setting may stand at the top, in `parameters`, or in the JSON text `sampling_parameters`.
Json flatten_settings(Fields& fields) {
  Json flat = fields.json();
  flat.erase("parameters");
  if (const auto parameters = fields.object("parameters")) flat.update(parameters->json());
  if (const auto text = Fields(flat).text("sampling_parameters")) {
    const Json more = parse_json(*text, "sampling_parameters");
    flat.update(Fields(more, "sampling_parameters").json());
    flat.erase("sampling_parameters");
  }
  // Triton's parameters can't be objects, so this one comes as JSON text too.
  if (const auto inner = flat.find("structured_outputs"); inner != flat.end() && inner->is_string())
    *inner = parse_json(inner->get<std::string>(), "structured_outputs");
  return flat;
}

void check_triton_version(const Call& call) {
  const auto version = call.path.find("version");
  if (version == call.path.end() || version->second == "1") return;
  throw Problem(
      404, fmt::format("the model has no version '{}'; its only version is 1", excerpt(version->second)));
}

class TritonWriter final : public Writer {
 public:
  TritonWriter(const Call& call, Fields& settings, const client::Request& request)
      : streams_(settings.flag("stream")),
        with_reason_(settings.flag("return_finish_reason")),
        with_input_count_(settings.flag("return_num_input_tokens")),
        with_output_count_(settings.flag("return_num_output_tokens")),
        head_({{"model_name", call.path.at("model")}, {"model_version", "1"}}) {
    if (const auto id = settings.text("id")) head_["id"] = excerpt(*id);
    const bool exclude_input = settings.boolean("exclude_input_in_output").value_or(streams_);
    if (streams_ && !exclude_input) settings.refuse("exclude_input_in_output", "must be true in a stream");
    if (streams_ && request.n > 1) settings.refuse("n", "must be 1 in a stream");
    if (!exclude_input) prefix_ = request.prompt.text;
    check_echo_size(settings, "n", prefix_.size(), request.n);
  }

  bool streams() const { return streams_; }

  void stream(Call& call, const Choice& choice, const client::Update& update) override {
    if (!streams_ || (update.tokens.empty() && !update.finish)) return;
    Json event = head_;
    event.update(outputs(choice, choice.text.substr(std::exchange(sent_, choice.text.size())),
                         update.tokens.size(), update.finish.has_value()));
    call.send_event(dump(event));
  }

  void finish(Call& call, const std::vector<Choice>& choices) override {
    if (streams_) return call.end_events();
    Json reply = head_;
    for (const Choice& choice : choices) {
      const Json values = outputs(choice, prefix_ + choice.text, choice.finish.generated_tokens, true);
      // An output is a tensor, which is written as a list unless it has one element.
      for (const auto& output : values.items()) {
        Json& tensor = reply[output.key()];
        choices.size() == 1 ? void(tensor = output.value()) : tensor.push_back(output.value());
      }
    }
    call.reply(reply);
  }

 private:
  Json outputs(const Choice& choice, const std::string& text, size_t tokens, bool finished) const {
    Json result = {{"text_output", text}};
    if (with_reason_) result["finish_reason"] = finished ? reason_of(choice.finish) : "None";
    if (with_input_count_) result["num_input_tokens"] = choice.start.prompt_token_ids.size();
    if (with_output_count_) result["num_output_tokens"] = tokens;
    return result;
  }

  bool streams_;
  bool with_reason_;
  bool with_input_count_;
  bool with_output_count_;
  Json head_;
  std::string prefix_;
  size_t sent_ = 0;
};

void answer_triton(Call& call, Fields& fields, Delivery delivery) {
  check_triton_version(call);
  const Json flat = flatten_settings(fields);
  Fields settings(flat, "", true);
  client::Request request{.model = {call.path.at("model")},
                          .prompt = {.text = settings.nonempty_text("text_input")}};
  if (const std::string adapter = settings.text("lora_name", kMaxNameBytes).value_or(""); !adapter.empty()) {
    if (!call.is_base(request.model.name)) {
      throw Problem(
          404, fmt::format("with lora_name the URL must name the base model, '{}'", call.services->base));
    }
    request.model.name = adapter;
    call.error_format = triton_lora_error;
  }
  read_sampling(settings, request);
  request.max_tokens = settings.integer("max_tokens", 1).value_or(16);
  request.file_defaults.max_tokens = !settings.find("max_tokens");
  auto writer = std::make_unique<TritonWriter>(call, settings, request);
  if (writer->streams() && delivery != Delivery::events)
    settings.refuse("stream", "needs the route generate_stream, or ModelStreamInfer");
  settings.unsupported("return_logprobs", "false");
  settings.unsupported("return_cumulative_logprob", "false");
  refuse_the_rest(settings);
  generate(call, {std::move(request)}, delivery, std::move(writer));
}

void triton_generate(Call& call, Fields& fields) { answer_triton(call, fields, Delivery::whole); }
void triton_generate_stream(Call& call, Fields& fields) { answer_triton(call, fields, Delivery::events); }

void triton_live(Call& call, Fields&) { call.exchange().reply(200, "text/plain", ""); }

void triton_model_ready(Call& call, Fields& fields) {
  check_triton_version(call);
  const std::string& name = call.path.at("model");
  // Probes carry no key, and the base's name is no secret.
  if (call.is_base(name)) return check_health(call, fields);
  throw Problem(404, fmt::format("'{}' is not the base model", excerpt(name)));
}

struct TritonTensor {
  std::string name;
  std::string type;
  int size = 1;  // -1: one for each answer
};

// As the metadata or, with other names for the same things, as the config lists them.
Json describe_tensors(const std::vector<TritonTensor>& tensors, bool inputs, bool for_config) {
  Json list = Json::array();
  for (const auto& [name, type, size] : tensors) {
    Json& entry = list.emplace_back(Json{{"name", name}});
    entry[for_config ? "data_type" : "datatype"] = !for_config       ? type
                                                   : type == "BYTES" ? "TYPE_STRING"
                                                                     : "TYPE_" + type;
    entry[for_config ? "dims" : "shape"] = Json::array({size});
    if (inputs && for_config) entry["optional"] = name != "text_input";
  }
  return list;
}

void describe_triton_model(Call& call, bool for_config) {
  static const std::vector<TritonTensor> inputs = {{"text_input", "BYTES"},
                                                   {"stream", "BOOL"},
                                                   {"sampling_parameters", "BYTES"},
                                                   {"exclude_input_in_output", "BOOL"},
                                                   {"return_finish_reason", "BOOL"},
                                                   {"return_num_input_tokens", "BOOL"},
                                                   {"return_num_output_tokens", "BOOL"}};
  static const std::vector<TritonTensor> outputs = {{"text_output", "BYTES", -1},
                                                    {"finish_reason", "BYTES", -1},
                                                    {"num_input_tokens", "UINT32", -1},
                                                    {"num_output_tokens", "UINT32", -1}};
  check_triton_version(call);
  const std::string& name = call.path.at("model");
  call.require_use(name, "model");
  Json model = {{"name", name},
                {"platform", "troupe"},
                {for_config ? "input" : "inputs", describe_tensors(inputs, true, for_config)},
                {for_config ? "output" : "outputs", describe_tensors(outputs, false, for_config)}};
  if (for_config) {
    model.update(
        {{"backend", "troupe"}, {"max_batch_size", 0}, {"model_transaction_policy", {{"decoupled", true}}}});
  } else {
    model["versions"] = Json::array({"1"});
  }
  call.cluster().model_info({name},
                            call.then<client::ModelInfo>([&call, model](auto&) { call.reply(model); }));
}

void triton_metadata(Call& call, Fields&) { describe_triton_model(call, false); }
void triton_config(Call& call, Fields&) { describe_triton_model(call, true); }

void triton_server(Call& call, Fields&) {
  call.reply({{"name", "troupe"},
              {"version", TROUPE_VERSION},
              {"extensions", Json::array({"generate", "model_configuration"})}});
}

}  // namespace

std::vector<Route> triton_routes() {
  return {
      {"POST", "/v2/models/{model}/versions/{version}/generate", Access::metered, triton_generate,
       triton_error},
      {"POST", "/v2/models/{model}/versions/{version}/generate_stream", Access::metered,
       triton_generate_stream, triton_error},
      {"POST", "/v2/models/{model}/generate", Access::metered, triton_generate, triton_error},
      {"POST", "/v2/models/{model}/generate_stream", Access::metered, triton_generate_stream, triton_error},
      {"GET", "/v2/models/{model}/versions/{version}/ready", Access::open, triton_model_ready, triton_error},
      {"GET", "/v2/models/{model}/ready", Access::open, triton_model_ready, triton_error},
      {"GET", "/v2/models/{model}/versions/{version}/config", Access::read, triton_config, triton_error},
      {"GET", "/v2/models/{model}/config", Access::read, triton_config, triton_error},
      {"GET", "/v2/models/{model}/versions/{version}", Access::read, triton_metadata, triton_error},
      {"GET", "/v2/models/{model}", Access::read, triton_metadata, triton_error},
      {"GET", "/v2/health/ready", Access::open, check_health, triton_error},
      {"GET", "/v2/health/live", Access::open, triton_live, triton_error},
      {"GET", "/v2", Access::open, triton_server, triton_error}};
}

}  // namespace troupe::http
