#include "tests/support/raw_checkpoint.h"

#include <fstream>

#include "runtime/common/files.h"
#include "tests/support/files.h"

namespace troupe::test {

RawCheckpoint::RawCheckpoint(const std::string& name) {
  const std::filesystem::path folder = source_path("tests/data/models") / name;
  config = read_json_object(folder / "config.json");
  if (!config.contains("quantization_config") && exists(folder / "hf_quant_config.json"))
    config["quantization_config"] = read_json_object(folder / "hf_quant_config.json").at("quantization");

  const std::string file = read_file(folder / "model.safetensors", 16 << 20);
  uint64_t length = 0;
  file.copy(reinterpret_cast<char*>(&length), sizeof length);
  const size_t data = sizeof length + length;
  const SortedJson header = SortedJson::parse(file.substr(sizeof length, length));
  for (const auto& [key, entry] : header.items()) {
    if (key == "__metadata__") continue;
    const std::vector<size_t> range = entry.at("data_offsets");
    tensors[key] = {entry.at("dtype"), entry.at("shape"), file.substr(data + range[0], range[1] - range[0])};
  }
}

void RawCheckpoint::save(const std::filesystem::path& folder) const {
  SortedJson header = SortedJson::object();
  std::string data;
  for (const auto& [key, tensor] : tensors) {
    header[key] = {{"dtype", tensor.type},
                   {"shape", tensor.shape},
                   {"data_offsets", {data.size(), data.size() + tensor.bytes.size()}}};
    data += tensor.bytes;
  }
  const std::string text = header.dump(-1, ' ', true, SortedJson::error_handler_t::replace);
  const uint64_t length = text.size();
  std::ofstream(folder / "model.safetensors", std::ios::binary)
      << std::string_view(reinterpret_cast<const char*>(&length), sizeof length) << text << data;
  std::ofstream(folder / "config.json") << config.dump();
}

}  // namespace troupe::test
