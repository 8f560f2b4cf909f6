// The routes that read a prompt's last token: vLLM's /classify, and OpenAI's /v1/embeddings.

#include <fmt/core.h>

#include <cmath>
#include <numeric>

#include "cluster/http/route.h"
#include "cluster/http/routes/openai.h"
#include "runtime/common/base64.h"

namespace troupe::http {
namespace {

// Adds a route's own members to an item of `data`.
using DescribeValues = std::function<void(std::vector<float> values, Json& item)>;

class PoolingWriter final : public Writer {
 public:
  PoolingWriter(Json head, DescribeValues describe)
      : head_(std::move(head)), describe_(std::move(describe)) {}

  void stream(Call&, const Choice&, const client::Update&) override {}

  void finish(Call& call, const std::vector<Choice>& choices) override {
    head_["system_fingerprint"] = choices[0].start.fingerprint;
    head_["usage"] = total_usage(choices, 1);
    const auto item = [this](const Choice& choice) {
      if (choice.finish.reason == client::FinishReason::aborted)
        throw Problem(503, "the request was aborted");
      Json result = object_with_room(4);
      result["index"] = choice.index;
      describe_(choice.finish.values, result);
      return result;
    };
    reply_with_choices(call, head_, choices, item, "data");
  }

 private:
  Json head_;
  DescribeValues describe_;
};

void pool(Call& call, Fields& fields, client::Output output, const char* id_prefix, DescribeValues describe) {
  client::Request shared{.model = read_model(fields), .output = output};
  shared.prompt.add_special_tokens = fields.boolean("add_special_tokens");
  shared.prompt.truncate = read_truncation(fields);
  shared.priority = fields.integer("priority", std::numeric_limits<int>::min()).value_or(0);
  read_user_and_salt(fields, shared);
  Json head = {{"id", id_prefix + read_request_id(call, fields, shared)},
               {"object", "list"},
               {"created", std::time(nullptr)},
               {"model", call.is_base(shared.model.name) ? call.services->base : shared.model.name}};
  if (fields.find("messages")) {
    // Unlike a chat completion, it adds no generation prompt unless asked to.
    shared.prompt.chat.emplace(read_chat(fields)).add_generation_prompt =
        fields.flag("add_generation_prompt");
  }
  auto requests = shared.prompt.chat ? std::vector{shared} : one_for_each_prompt(fields, "input", shared);
  refuse_the_rest(fields);
  generate(call, std::move(requests), Delivery::whole,
           std::make_unique<PoolingWriter>(std::move(head), std::move(describe)));
}

// A single score is a reward model's, and goes through the sigmoid.
void turn_into_probabilities(std::vector<float>& scores) {
  if (scores.size() == 1) {
    scores[0] = 1 / (1 + std::exp(-scores[0]));
    return;
  }
  const float most = std::ranges::max(scores);
  float total = 0;
  for (float& score : scores) total += score = std::exp(score - most);
  for (float& score : scores) score /= total;
}

void classify(Call& call, Fields& fields) {
  const bool activated = fields.boolean("use_activation").value_or(true);
  pool(call, fields, client::Output::scores, "classify-", [activated](std::vector<float> scores, Json& item) {
    // PEFT saves no names for the labels. These are transformers' own.
    item["label"] = fmt::format("LABEL_{}", std::ranges::max_element(scores) - scores.begin());
    item["num_classes"] = scores.size();
    if (activated) turn_into_probabilities(scores);
    item["probs"] = scores;
  });
}

void normalise(std::vector<float>& values) {
  const auto square = [](double value) { return value * value; };
  const double length =
      std::sqrt(std::transform_reduce(values.begin(), values.end(), 0.0, std::plus(), square));
  for (float& value : values) value = static_cast<float>(value / std::max(length, 1e-12));
}

void embed(Call& call, Fields& fields) {
  const bool packed = fields.one_of("encoding_format", {"float", "base64"}) == "base64";
  const std::optional<int> dimensions = fields.integer("dimensions", 1);
  const bool older_name = fields.boolean("normalize").value_or(true);
  const bool normalised = fields.boolean("use_activation").value_or(older_name);
  fields.one_of("embed_dtype", {"float32"});
  fields.one_of("endianness", {"native", "little"});
  pool(call, fields, client::Output::vector, "embd-", [=](std::vector<float> values, Json& item) {
    if (dimensions > std::ssize(values))
      throw Problem(400, fmt::format("dimensions may be at most {} for this model", values.size()),
                    "dimensions");
    if (dimensions) values.resize(*dimensions);
    if (normalised) normalise(values);
    const std::string_view bytes(reinterpret_cast<const char*>(values.data()),
                                 std::span(values).size_bytes());
    item["object"] = "embedding";
    item["embedding"] = packed ? Json(to_base64(bytes)) : Json(values);
  });
}

}  // namespace

std::vector<Route> pooling_routes() {
  return {{"POST", "/classify", Access::metered, classify, openai_error},
          {"POST", "/v1/embeddings", Access::metered, embed, openai_error}};
}

}  // namespace troupe::http
