#include <fmt/format.h>
#include <xxhash.h>

#include <cstring>
#include <sstream>

#include "runtime/adapter/blend.h"
#include "runtime/adapter/build_pack.h"
#include "runtime/adapter/import.h"
#include "runtime/adapter/pack_bytes.h"
#include "runtime/adapter/pickle.h"
#include "runtime/adapter/torch_file.h"
#include "runtime/adapter/zip_archive.h"
#include "runtime/common/error.h"
#include "runtime/common/files.h"
#include "runtime/common/json.h"
#include "tests/fuzz/driver/fuzzer.h"
#include "tests/fuzz/files/bases.h"
#include "tests/support/files.h"

namespace troupe::fuzz {
namespace {

using Seeds = std::vector<std::string>;

// Of a seed's tensors, and of all that an input may describe.
constexpr size_t kMaxSeedBytes = 256 << 10;
constexpr size_t kMaxDescribedBytes = 1 << 20;

// What is read must survive being stored.
void expect_round_trip(const NamedTensors& tensors) {
  const std::string file = write_safetensors({.tensors = tensors});
  const NamedTensors again = parse_safetensors(file, "the copy").tensors;
  expect(again.size() == tensors.size(), "the copy has every tensor");
  for (const auto& [key, tensor] : again) {
    expect(tensor.shape == tensors.at(key).shape && tensor.bytes == tensors.at(key).bytes,
           "the copy is equal");
    tensor.floats();
  }
}

// safetensors: a file, or a header, a line break and the data, so that the header may change its length.

std::string_view halves(size_t count) {
  static const std::vector<kernels::Bf16> kValues(kMaxDescribedBytes / 2, kernels::to_bf16(0.5));
  return {reinterpret_cast<const char*>(kValues.data()), 2 * count};
}

Seeds safetensors_seeds() {
  const NamedTensors tensors = {
      {"model.layers.0.self_attn.o_proj.lora_A.weight", {DType::bf16, {1, 256}, halves(256)}},
      {"model.layers.0.self_attn.o_proj.lora_B.weight", {DType::f16, {64, 1}, halves(64)}},
      {"model.norm.weight", {DType::f32, {64}, halves(128)}}};
  const AdapterContent content(R"({"peft_type":"LORA","r":1})", tensors, {{"chat_template.jinja", "hi"}});
  std::string split(content.bytes().substr(sizeof(uint64_t)));
  split.insert(split.rfind('}') + 1, "\n");
  std::erase(split, ' ');
  return {std::string(content.bytes()), split};
}

void run_safetensors(std::string_view input) {
  std::string file(input);
  if (const uint64_t length = input.find('\n'); input.starts_with("{\"") && length != input.npos) {
    file.erase(length, 1).insert(0, reinterpret_cast<const char*>(&length), sizeof length);
  }
  expect_round_trip(parse_safetensors(file, "the file").tensors);
  serve(AdapterContent(file), bases()[0]);
}

// pickle: an archive, or a pickle to put in the place of a real archive's.

const std::string& real_archive() {
  static const std::string kFile =
      read_file(test::source_path("tests/data/adapters/llama/pickle/adapter_model.bin"), kMaxSeedBytes);
  return kFile;
}

const std::string& real_pickle() {
  static const std::string kPickle = [] {
    ZipArchive archive(real_archive(), "the seed");
    return archive.read(archive.first_name());
  }();
  return kPickle;
}

Seeds pickle_seeds() { return {real_archive(), real_pickle()}; }

void run_pickle(std::string_view input) {
  std::string archive(input);
  if (!input.starts_with("PK")) {
    read_pickled_tensors(input, "the pickle");
    archive = real_archive();
    input.copy(&archive[archive.find(real_pickle())], real_pickle().size());
  }
  expect_round_trip(read_torch_file(archive, "the archive").tensors);
}

// adapter_config: a byte that chooses the base, the config on one line, and a line of key and shape for each
// tensor.

std::string outline_of(const AdapterContent& content) {
  const Json saved = Json::parse(content.config());
  Json config;
  for (const auto& [field, value] : saved.items()) {
    if (!value.empty() && value != false) config[field] = value;
  }
  std::string outline = config.dump() + "\n";
  for (const auto& [key, tensor] : content.tensors())
    outline +=
        fmt::format("{} {}\n", key.substr(std::strlen("base_model.model.")), fmt::join(tensor.shape, " "));
  return outline;
}

template <class Make>
Seeds seeds_from_adapters(Make make) {
  Seeds seeds;
  for (size_t choice = 0; choice < bases().size(); ++choice) {
    for (const std::filesystem::path& folder : bases()[choice].adapters) {
      const AdapterContent content = import_adapter(folder);
      if (content.bytes().size() > kMaxSeedBytes) continue;
      seeds.push_back(static_cast<char>(choice) + make(content, bases()[choice]));
    }
  }
  return seeds;
}

Seeds adapter_config_seeds() {
  return seeds_from_adapters([](const AdapterContent& content, const Base&) { return outline_of(content); });
}

NamedTensors read_outlined_tensors(std::istream& lines) {
  NamedTensors tensors;
  double room = kMaxDescribedBytes;
  for (std::string line, key; std::getline(lines, line);) {
    std::istringstream words(line);
    TensorView tensor{DType::bf16};
    double count = 1;
    words >> key;
    for (uint32_t extent = 0; tensor.shape.size() < 3 && words >> extent; count *= extent)
      tensor.shape.push_back(extent);
    if ((room -= 2 * count) < 0) refuse("too much is described");
    std::erase_if(key, [](char letter) { return letter < 0; });  // both readers give only valid text
    tensor.bytes = halves(static_cast<size_t>(count));
    tensors[key] = tensor;
  }
  return tensors;
}

void run_adapter_config(std::string_view input) {
  const Base& base = take_base(input);
  std::istringstream lines{std::string(input)};
  std::string config;
  std::getline(lines, config);
  const AdapterContent content(parse_json(config, "the config").dump(), read_outlined_tensors(lines), {});
  serve(content, base);
  if (content.bytes().size() > kMaxSeedBytes / 16) return;

  const BlendPart parts[] = {{content, 1}, {content, -0.5}};
  const BlendOptions options{static_cast<BlendStrategy>(input.size() % 5), 0.5};
  try {
    serve(blend_adapters(parts, options, base.model), base);
  } catch (const Error& error) {  // not every adapter can be blended
    if (error.kind() == ErrorKind::internal) throw;
  }
}

// pack: a byte that chooses the base, the size in tiles, and the pack's first bytes. The rest are zeros, and
// the checksum is put right.

std::string start_of_pack(const AdapterContent& content, const Base& base) {
  const Pack pack = build_pack(content, base.model, *base.weights, allocate_plain);
  size_t end = pack.directory.sites.size() * sizeof(kernels::SiteChange);
  for (const kernels::SiteChange& change : pack.directory.sites)
    end = std::max(end, change.row_ids * kernels::kTileBytes + change.row_count * sizeof(int32_t));
  const auto tiles = static_cast<uint16_t>(pack.bytes.size() / kernels::kTileBytes);
  return std::string(reinterpret_cast<const char*>(&tiles), sizeof tiles)
      .append(reinterpret_cast<const char*>(pack.bytes.data()), pack.bytes.size() - pack.tiles.size() + end);
}

Seeds pack_seeds() {
  Seeds seeds = seeds_from_adapters(start_of_pack);
  std::erase_if(seeds, [](const std::string& seed) { return seed.size() > 8192; });
  return seeds;
}

void run_pack(std::string_view input) {
  const Base& base = take_base(input);
  uint16_t tiles = 0;
  input.remove_prefix(input.copy(reinterpret_cast<char*>(&tiles), sizeof tiles));
  const size_t size = (tiles % 1024) * kernels::kTileBytes;
  const kernels::HostBytes storage = allocate_plain(size);
  auto* bytes = reinterpret_cast<char*>(storage.get());
  std::memset(bytes, 0, size);
  if (input.copy(bytes, size) > 0) {
    const uint64_t checksum = XXH3_64bits(bytes + sizeof checksum, size - sizeof checksum);
    std::memcpy(bytes, &checksum, sizeof checksum);
  }
  use_pack(open_pack(storage, size, base.model), base.model);
}

}  // namespace

std::vector<Fuzzer> fuzzers() {
  return {{"safetensors", safetensors_seeds, run_safetensors},
          {"pickle", pickle_seeds, run_pickle},
          {"adapter_config", adapter_config_seeds, run_adapter_config},
          {"pack", pack_seeds, run_pack}};
}

}  // namespace troupe::fuzz
