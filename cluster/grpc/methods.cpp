#include "cluster/grpc/methods.h"

#include <fmt/format.h>
#include <google/protobuf/wire_format_lite.h>
#include <triton.pb.h>

#include "cluster/http/encodings.h"
#include "cluster/http/problem.h"
#include "runtime/common/json.h"
#include "runtime/source/http.h"

namespace troupe::rpc {
namespace {

using http::excerpt;
using http::Problem;

constexpr char kFinalParameter[] = "triton_final_response";

// The fields are counted first, since each takes a hundred times more memory than it need take bytes.
template <class Message>
Message parse(const std::string& bytes) {
  constexpr int kMaxFields = 1024;
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(bytes.data()),
                                               static_cast<int>(bytes.size()));
  for (int fields = 0; google::protobuf::internal::WireFormatLite::SkipField(&input, input.ReadTag());) {
    if (++fields > kMaxFields)
      throw Problem(400, fmt::format("the request has more than {} tensors and parameters", kMaxFields));
  }
  Message message;
  if (!message.ParseFromString(bytes)) throw Problem(400, "the request is not a message of this method");
  return message;
}

Json value_of(int status, std::string_view text) {
  if (constexpr std::string_view kEvent = "data: "; text.starts_with(kEvent))
    text.remove_prefix(kEvent.size());
  Json value = Json::parse(text);
  if (!value.contains("error")) return value;
  const Json& error = value["error"];
  throw Problem(status == 200 ? 503 : status,
                (error.is_object() ? error.at("message") : error).get<std::string>());
}

std::string route_of(const std::string& model, const std::string& version, std::string_view end) {
  if (model.empty()) throw Problem(400, "the request names no model");
  if (version.find('/') != std::string::npos) throw Problem(404, "the model's only version is 1");
  return fmt::format("/v2/models/{}/versions/{}{}", source::url_escape(model),
                     version.empty() ? "1" : source::url_escape(version), end);
}

std::string route_of(const std::string& message, std::string_view end) {
  const auto model = parse<triton::ModelName>(message);
  return route_of(model.name(), model.version(), end);
}

Question probe(std::string target, int if_not = 0) {
  return {.target = std::move(target), .answer = [if_not](int status, std::string_view) {
            triton::Verdict verdict;
            verdict.set_value(status == 200 ? 1 : if_not);
            return verdict.SerializeAsString();
          }};
}

std::string server_metadata(int status, std::string_view text) {
  const Json server = value_of(status, text);
  triton::ServerMetadata reply;
  reply.set_name(server.at("name").get<std::string>());
  reply.set_version(server.at("version").get<std::string>());
  for (const Json& extension : server.at("extensions")) reply.add_extensions(extension.get<std::string>());
  return reply.SerializeAsString();
}

std::string model_metadata(int status, std::string_view text) {
  const Json model = value_of(status, text);
  const auto describe = [](const Json& from, triton::Tensor& to) {
    to.set_name(from.at("name").get<std::string>());
    to.set_datatype(from.at("datatype").get<std::string>());
    to.add_shape(from.at("shape").at(0).get<int64_t>());
  };
  triton::ModelMetadata reply;
  reply.set_name(model.at("name").get<std::string>());
  reply.add_versions(model.at("versions").at(0).get<std::string>());
  reply.set_platform(model.at("platform").get<std::string>());
  for (const Json& input : model.at("inputs")) describe(input, *reply.add_inputs());
  for (const Json& output : model.at("outputs")) describe(output, *reply.add_outputs());
  return reply.SerializeAsString();
}

std::string model_config(int status, std::string_view text) {
  const Json model = value_of(status, text);
  const auto describe = [](const Json& from, auto* to) {
    static const std::map<std::string, int> types = {
        {"TYPE_BOOL", 1}, {"TYPE_UINT32", 4}, {"TYPE_STRING", 13}};
    to->set_name(from.at("name").get<std::string>());
    to->set_data_type(types.at(from.at("data_type").get<std::string>()));
    to->add_dims(from.at("dims").at(0).get<int64_t>());
    return to;
  };
  triton::ModelConfigReply reply;
  auto& config = *reply.mutable_config();
  config.set_name(model.at("name").get<std::string>());
  config.set_platform(model.at("platform").get<std::string>());
  config.set_backend(model.at("backend").get<std::string>());
  for (const Json& input : model.at("input"))
    describe(input, config.add_input())->set_optional(input.at("optional").get<bool>());
  for (const Json& output : model.at("output")) describe(output, config.add_output());
  config.mutable_model_transaction_policy()->set_decoupled(true);
  return reply.SerializeAsString();
}

// Raw numbers are little-endian, and a raw string follows its length.
std::string raw_number(size_t number) {
  const auto word = static_cast<uint32_t>(number);
  return {reinterpret_cast<const char*>(&word), sizeof word};
}

Json element_of(const triton::Tensor& tensor, const std::string* raw) {
  const auto refuse = [&](std::string_view complaint) {
    return Problem(400, fmt::format("the input '{}' {}", excerpt(tensor.name()), complaint));
  };
  if (tensor.has_parameters()) throw refuse("has parameters, such as shared memory, which are not supported");
  if (std::ranges::count(tensor.shape(), 1) != tensor.shape_size()) throw refuse("must have the shape [1]");
  const auto& contents = tensor.contents();
  if (tensor.datatype() == "BOOL") {
    if (raw && raw->size() == 1) return raw->front() != 0;
    if (!raw && contents.flags_size() == 1) return contents.flags(0);
  } else if (tensor.datatype() == "BYTES") {
    constexpr size_t kLength = sizeof(uint32_t);
    if (raw && raw->starts_with(raw_number(raw->size() - kLength))) return raw->substr(kLength);
    if (!raw && contents.has_text()) return contents.text();
  } else {
    throw refuse("must be of type BYTES or BOOL");
  }
  throw refuse("must hold one element");
}

Json parameter_of(const triton::Parameter& parameter) {
  if (parameter.has_flag()) return parameter.flag();
  if (parameter.has_integer()) return parameter.integer();
  if (parameter.has_number()) return parameter.number();
  if (parameter.has_count()) return parameter.count();
  return parameter.has_text() ? Json(parameter.text()) : Json();
}

Json fields_of(const triton::InferRequest& request) {
  const int raw = request.raw_input_contents_size();
  if (raw != 0 && raw != request.inputs_size())
    throw Problem(400, "raw_input_contents must have one entry for each input, or none");
  Json fields = Json::object();
  const auto add = [&](const std::string& name, Json value) {
    if (!fields.emplace(name, std::move(value)).second)
      throw Problem(400, fmt::format("'{}' is given twice", excerpt(name)));
  };
  for (int index = 0; index < request.inputs_size(); ++index) {
    const triton::Tensor& input = request.inputs(index);
    add(input.name(), element_of(input, raw ? &request.raw_input_contents(index) : nullptr));
  }
  for (const auto& [name, parameter] : request.parameters()) {
    // No empty one is needed, since the last reply is marked as such.
    if (name != "triton_enable_empty_final_response") add(name, parameter_of(parameter));
  }
  return fields;
}

std::vector<std::string> outputs_of(const triton::InferRequest& request) {
  std::vector<std::string> all = {"text_output", "finish_reason", "num_input_tokens", "num_output_tokens"};
  std::vector<std::string> wanted;
  for (const auto& output : request.outputs()) {
    if (!std::ranges::count(all, output.name()) || output.has_parameters()) {
      throw Problem(400, fmt::format("the output '{}' is not one of {}, with no parameters",
                                     excerpt(output.name()), fmt::join(all, ", ")));
    }
    if (!std::ranges::count(wanted, output.name())) wanted.push_back(output.name());
  }
  return wanted.empty() ? all : wanted;
}

// The route writes a tensor of one element as that element, over which a loop goes once.
void add_output(triton::InferReply& reply, const std::string& name, const Json& values) {
  triton::Tensor& tensor = *reply.add_outputs();
  tensor.set_name(name);
  tensor.set_datatype(values.front().is_string() ? "BYTES" : "UINT32");
  tensor.add_shape(static_cast<int64_t>(values.size()));
  std::string& raw = *reply.add_raw_output_contents();
  for (const Json& value : values) {
    const auto* text = value.get_ptr<const std::string*>();
    raw += text ? raw_number(text->size()) + *text : raw_number(value.get<size_t>());
  }
}

void read_inference(const std::string& message, Question& question, bool in_stream) {
  constexpr size_t kMaxIdBytes = 1024;  // each reply repeats it
  const auto request = parse<triton::InferRequest>(message);
  if (request.id().size() > kMaxIdBytes)
    throw Problem(400, fmt::format("id is longer than {} bytes", kMaxIdBytes));
  question.id = request.id();
  question.target =
      route_of(request.model_name(), request.model_version(), in_stream ? "/generate_stream" : "/generate");
  std::vector<std::string> outputs = outputs_of(request);
  Json fields = fields_of(request);
  // It is always asked for, since it shows which reply is the last.
  if (Json& wanted = fields["return_finish_reason"];
      wanted.is_null() || wanted == false || wanted == "false") {
    std::erase(outputs, "finish_reason");
    wanted = true;
  }
  try {
    question.body = fields.dump();
  } catch (const Json::type_error&) {
    throw Problem(400, "an input is not UTF-8 text");
  }
  question.answer = [id = question.id, outputs, in_stream](int status, std::string_view text) {
    const Json answer = value_of(status, text);
    triton::StreamReply wrapped;
    triton::InferReply& reply = *wrapped.mutable_reply();
    reply.set_model_name(answer.at("model_name").get<std::string>());
    reply.set_model_version(answer.at("model_version").get<std::string>());
    reply.set_id(id);
    for (const std::string& name : outputs) {
      if (answer.contains(name)) add_output(reply, name, answer[name]);
    }
    if (!in_stream) return reply.SerializeAsString();
    (*reply.mutable_parameters())[kFinalParameter].set_flag(answer.value("finish_reason", Json()) != "None");
    return wrapped.SerializeAsString();
  };
}

using Bytes = const std::string&;

constexpr int kNotServing = 2;
constexpr Method kHealthCheck = {"/grpc.health.v1.Health/Check",
                                 [](Bytes, Question& q) { q = probe("/v2/health/ready", kNotServing); }};
constexpr Method kTritonMethods[] = {
    {"ServerLive", [](Bytes, Question& q) { q = probe("/v2/health/live"); }},
    {"ServerReady", [](Bytes, Question& q) { q = probe("/v2/health/ready"); }},
    {"ModelReady", [](Bytes m, Question& q) { q = probe(route_of(m, "/ready")); }},
    {"ServerMetadata", [](Bytes, Question& q) { q = {.target = "/v2", .answer = server_metadata}; }},
    {"ModelMetadata",
     [](Bytes m, Question& q) { q = {.target = route_of(m, ""), .answer = model_metadata}; }},
    {"ModelConfig",
     [](Bytes m, Question& q) { q = {.target = route_of(m, "/config"), .answer = model_config}; }},
    {"ModelInfer", [](Bytes m, Question& q) { read_inference(m, q, false); }},
    {"ModelStreamInfer", [](Bytes m, Question& q) { read_inference(m, q, true); }, true},
};

}  // namespace

const Method* find_method(std::string_view name) {
  constexpr std::string_view kService = "/inference.GRPCInferenceService/";
  if (name == kHealthCheck.name) return &kHealthCheck;
  if (!name.starts_with(kService)) return nullptr;
  const Method* found = std::ranges::find(kTritonMethods, name.substr(kService.size()), &Method::name);
  return found == std::end(kTritonMethods) ? nullptr : found;
}

std::string error_in_stream(const std::string& id, const std::string& cause) {
  triton::StreamReply error;
  // A quoted name may have been cut within a character, and a client can't read a message that isn't UTF-8.
  const std::string quoted = Json(cause).dump(-1, ' ', false, Json::error_handler_t::replace);
  error.set_error_message(Json::parse(quoted).get<std::string>());
  error.mutable_reply()->set_id(id);
  (*error.mutable_reply()->mutable_parameters())[kFinalParameter].set_flag(true);
  return error.SerializeAsString();
}

}  // namespace troupe::rpc
