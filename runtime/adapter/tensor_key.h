#pragma once

// Reads the names that PEFT and the trainers built on it give to tensors.

#include <string>
#include <string_view>

namespace troupe {

enum class TensorRole {
  down,            // lora_A
  up,              // lora_B
  up_bias,         // of lora_B
  embedding_down,  // lora_embedding_A
  embedding_up,    // lora_embedding_B
  magnitude,       // DoRA's
  weight,          // the module's own
  saved_weight,    // the copy inside a modules_to_save wrapper
  base_weight,     // what lies under a wrapper
  bias,
  base_bias,  // under a modules_to_save wrapper, which never reads it
  token_rows,
  training_state,
  unknown,
};

struct TensorKey {
  std::string path;  // of the module, in the model that was trained
  TensorRole role = TensorRole::unknown;
};

TensorKey parse_tensor_key(std::string_view key);

// Equal for the paths that one module has with and without a wrapping model around it.
std::string bare_module_path(std::string_view path);

}  // namespace troupe
