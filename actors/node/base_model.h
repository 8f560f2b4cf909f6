#pragma once

#include "actors/node/node.h"
#include "actors/protocol/messages.h"
#include "runtime/text/model_text.h"

namespace troupe {

// What a node reads from the model's folder.
struct BaseModel {
  Architecture architecture;
  std::shared_ptr<const ModelText> text;   // only on a front
  std::shared_ptr<const Weights> weights;  // only with workers
  wire::Identity identity;
};

BaseModel read_base_model(const NodeSettings& settings);

}  // namespace troupe
