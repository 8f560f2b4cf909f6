#include <atomic>
#include <list>
#include <set>

#include "runtime/common/error.h"
#include "runtime/common/files.h"
#include "runtime/model/config_fields.h"
#include "runtime/model/safetensors.h"
#include "runtime/model/weights.h"

namespace troupe {
namespace {

namespace fs = std::filesystem;

std::set<std::string> weight_files(const fs::path& folder) {
  if (fs::exists(folder / "model.safetensors")) return {"model.safetensors"};
  const fs::path index_path = folder / "model.safetensors.index.json";
  if (!fs::exists(index_path)) {
    fail(ErrorKind::not_found,
         "{} has neither model.safetensors nor model.safetensors.index.json; Troupe reads base models as "
         "safetensors only",
         folder.string());
  }
  const ConfigFields index =
      ConfigFields(read_json_object(index_path), index_path.string()).object("weight_map");
  std::set<std::string> files;
  for (const auto& [tensor, file] : index.json().items()) {
    if (fs::path(index.text(tensor)).has_parent_path())
      index.refuse_field(tensor, "it must name a file beside the index");
    files.insert(file.get<std::string>());
  }
  return files;
}

// Buffers that older files hold and transformers recomputes, and the image half of Gemma 3.
bool plays_no_part(std::string_view key) {
  return key.ends_with(".rotary_emb.inv_freq") || key.ends_with(".attn.bias") ||
         key.ends_with(".attn.masked_bias") || key.find("vision_tower.") != std::string_view::npos ||
         key.find("multi_modal_projector.") != std::string_view::npos;
}

class Checkpoint : public Weights {
 public:
  Checkpoint(const fs::path& folder, const Architecture& model) : folder_(folder.string()) {
    const std::string& embedding = model.modules[model.embedding].path;
    body_ = embedding.substr(0, embedding.find('.') + 1);
    for (const std::string& name : weight_files(folder)) open(folder / name);
    for (const Module& module : model.modules) {
      if (module.kind == ModuleKind::head && model.tied_head) {
        tie(module, used_.at(embedding + ".weight"));
      } else if (module.kind == ModuleKind::norm) {
        claim(module.path + ".weight", {module.rows});
      } else {
        claim(module.path + ".weight",
              module.transposed ? Shape{module.columns, module.rows} : Shape{module.rows, module.columns});
      }
      if (module.has_bias) claim(module.path + ".bias", {module.rows});
    }
    if (!unused_.empty()) {
      refuse("{} holds tensor {}, which the {} model in its config.json lacks", folder_,
             unused_.begin()->first, model.family);
    }
  }

  void read_rows(const Module& module, int first_row, std::span<kernels::Bf16> out) const override {
    const Stored& stored = used_.at(module.path + ".weight");
    const size_t columns = module.columns;
    if (module.transposed) {
      std::vector<kernels::Bf16> run(out.size() / columns);
      for (size_t column = 0; column < columns; ++column) {
        stored.tensor.read(column * module.rows + first_row, run);
        for (size_t row = 0; row < run.size(); ++row) out[row * columns + column] = run[row];
      }
    } else {
      stored.tensor.read(first_row * columns, out);
    }
    stored.count_read(out.size_bytes());
  }

  std::vector<float> read_norm(const Module& module) const override {
    return used_.at(module.path + ".weight").tensor.floats();
  }
  std::vector<float> read_bias(const Module& module) const override {
    return used_.at(module.path + ".bias").tensor.floats();
  }

 private:
  using Shape = std::vector<int64_t>;

  struct File {
    explicit File(const fs::path& path) : mapping(path) {}
    MappedFile mapping;
    std::atomic<size_t> bytes_read = 0;
  };

  struct Stored {
    TensorView tensor;
    File* file = nullptr;

    // Else a process would hold each weight twice, as read and as loaded.
    void count_read(size_t bytes) const {
      constexpr size_t kResidentBytes = 8 << 20;
      if ((file->bytes_read += bytes) < kResidentBytes) return;
      file->bytes_read = 0;
      file->mapping.release_memory();
    }
  };

  void open(const fs::path& path) {
    File& file = files_.emplace_back(path);
    Safetensors content = parse_safetensors(file.mapping.bytes(), path.string());
    for (const auto& [key, type] : content.other_types) {
      if (!plays_no_part(key))
        refuse("{}: tensor {} is {}; Troupe reads BF16, F16 and F32", path.string(), key, type);
    }
    for (auto& [key, tensor] : content.tensors) {
      if (plays_no_part(key)) continue;
      if (!unused_.emplace(bare(key), Stored{std::move(tensor), &file}).second)
        refuse("{} holds tensor {} twice", folder_, key);
    }
  }

  // A key without the wrappers that vary with the class that saved it.
  std::string bare(std::string_view key) const {
    for (const std::string_view wrapper : {std::string_view(body_), {"language_model."}, {body_}}) {
      if (key.starts_with(wrapper)) key.remove_prefix(wrapper.size());
    }
    return std::string(key);
  }

  void claim(const std::string& key, const Shape& shape) {
    auto found = unused_.extract(bare(key));
    if (!found) refuse("{} lacks tensor {}", folder_, key);
    if (found.mapped().tensor.shape != shape) {
      refuse("{}: tensor {} has shape {}, but config.json implies {}", folder_, key,
             describe_shape(found.mapped().tensor.shape), describe_shape(shape));
    }
    used_[key] = std::move(found.mapped());
  }

  void tie(const Module& head, const Stored& embedding) {
    const std::string key = head.path + ".weight";
    if (const auto copy = unused_.extract(key)) {
      if (copy.mapped().tensor.bytes != embedding.tensor.bytes) {
        refuse(
            "{}: config.json ties {} to the embedding, but the two differ; set tie_word_embeddings to false",
            folder_, key);
      }
      for (const File& file : files_) file.mapping.release_memory();
    }
    used_[key] = embedding;
  }

  std::string folder_;
  std::string body_;
  std::list<File> files_;
  std::map<std::string, Stored> unused_;
  std::map<std::string, Stored> used_;
};

}  // namespace

std::unique_ptr<Weights> open_checkpoint(const fs::path& folder, const Architecture& architecture) {
  return std::make_unique<Checkpoint>(folder, architecture);
}

}  // namespace troupe
