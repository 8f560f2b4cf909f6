#pragma once

#include <catch2/catch.hpp>
#include <list>

#include "runtime/adapter/build_pack.h"
#include "runtime/adapter/check.h"
#include "runtime/adapter/import.h"
#include "runtime/adapter/pack_bytes.h"
#include "runtime/common/json.h"
#include "tests/peft/harness/answers.h"

namespace troupe::test {

// Replaces each `from` in `text`.
inline std::string replaced(std::string text, std::string_view from, std::string_view to) {
  for (size_t at = 0; (at = text.find(from, at)) != text.npos; at += to.size())
    text.replace(at, from.size(), to);
  return text;
}

inline std::string bytes_of(const Pack& pack) {
  return {reinterpret_cast<const char*>(pack.bytes.data()), pack.bytes.size()};
}

// An adapter that PEFT saved, to be changed as a trainer or an accident would.
struct EditedAdapter {
  EditedAdapter(const std::string& model_name, const std::string& adapter)
      : model(read_architecture(model_folder(model_name))),
        weights(open_checkpoint(model_folder(model_name), model)),
        original(import_adapter(adapter_folder(model_name, adapter))),
        config(Json::parse(original.config())),
        tensors(original.tensors()) {}

  static std::string key(const std::string& name) { return "base_model.model." + name; }

  void fill(const std::string& name, const std::vector<int64_t>& shape, float value = 1) {
    size_t count = 1;
    for (const int64_t extent : shape) count *= extent;
    put(name, shape, std::vector<float>(count, value));
  }
  void put(const std::string& name, const std::vector<int64_t>& shape, const std::vector<float>& values) {
    const std::string& bytes =
        buffers.emplace_back(reinterpret_cast<const char*>(values.data()), 4 * values.size());
    tensors[key(name)] = {DType::f32, shape, bytes};
  }
  void drop(std::string_view part) {
    REQUIRE(std::erase_if(tensors,
                          [&](const auto& tensor) { return tensor.first.find(part) != std::string::npos; }));
  }
  void respell(std::string_view from, std::string_view to) {
    NamedTensors renamed;
    for (const auto& [name, tensor] : tensors) renamed[replaced(name, from, to)] = tensor;
    tensors = std::move(renamed);
  }

  AdapterContent content() const { return {config.dump(), tensors, original.text_files()}; }
  AdapterSummary check() const { return check_adapter(content(), model); }
  Pack pack() const { return build_pack(content(), model, *weights, allocate_plain); }
  bool packs_as_before() const {
    return bytes_of(pack()) == bytes_of(build_pack(original, model, *weights, allocate_plain));
  }

  Architecture model;
  std::unique_ptr<Weights> weights;
  AdapterContent original;
  Json config;
  NamedTensors tensors;
  std::list<std::string> buffers;
};

// The message of the `invalid` Error that `action` throws.
template <class Action>
std::string refusal_of(Action action) {
  try {
    action();
  } catch (const Error& error) {
    return error.kind() == ErrorKind::invalid ? error.what() : "(an Error of another kind)";
  }
  return "(not refused)";
}

}  // namespace troupe::test
