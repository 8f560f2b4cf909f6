#include "runtime/common/error.h"
#include "runtime/model/packed_tensor.h"

namespace troupe {
namespace {

class Checkpoint : public Weights {
 public:
  Checkpoint(const std::filesystem::path& folder, const Architecture& model)
      : files_(folder, body_of(model)) {
    for (const Module& module : model.modules) {
      if (module.kind == ModuleKind::norm) {
        weights_[module.path] = files_.claim(module.path + ".weight", {module.rows});
      } else if (module.kind == ModuleKind::head && model.tied_head) {
        tie(module, weights_.at(model.modules[model.embedding].path));
      } else {
        claim_matrix(module, model);
      }
      if (module.has_bias) biases_[module.path] = files_.claim(module.path + ".bias", {module.rows});
    }
    if (const std::optional<std::string> key = files_.first_unclaimed()) {
      refuse("{} holds tensor {}, which the {} model in its config.json lacks", files_.folder(), *key,
             model.family);
    }
  }

  std::vector<float> read_norm(const Module& module) const override {
    return weights_.at(module.path).floats();
  }
  std::vector<float> read_bias(const Module& module) const override {
    return biases_.at(module.path).floats();
  }

 private:
  static std::string body_of(const Architecture& model) {
    const std::string& embedding = model.modules[model.embedding].path;
    return embedding.substr(0, embedding.find('.') + 1);
  }

  void claim_matrix(const Module& module, const Architecture& model) {
    if (model.stored_packed) {
      if (std::optional<PackedTensor> packed = PackedTensor::claim(files_, module, model.packing)) {
        packed_.emplace(module.path, std::move(*packed));
        return;
      }
    }
    std::vector<int64_t> shape = {module.rows, module.columns};
    if (module.transposed) std::swap(shape[0], shape[1]);
    weights_[module.path] = files_.claim(module.path + ".weight", shape);
    if (model.stored_packed && module.packing != kernels::Packing::none) {
      refuse("{}: tensor {}.weight is not quantised, but quantization_config doesn't list it as left out",
             files_.folder(), module.path);
    }
  }

  void tie(const Module& head, const TensorView& embedding) {
    const std::string key = head.path + ".weight";
    if (files_.has(key)) {
      if (files_.claim(key).bytes != embedding.bytes) {
        refuse(
            "{}: config.json ties {} to the embedding, but the two differ; set tie_word_embeddings to false",
            files_.folder(), key);
      }
      files_.count_read(embedding.bytes.size());
    }
    weights_[head.path] = embedding;
  }

  kernels::Packing stored_packing(const Module& module) const override {
    const auto found = packed_.find(module.path);
    return found == packed_.end() ? kernels::Packing::none : found->second.packing();
  }

  void read_stored(const Module& module, const Block& block, std::span<kernels::Bf16> out) const override {
    const TensorView& tensor = weights_.at(module.path);
    const size_t columns = block.columns;
    const size_t rows = out.size() / columns;
    if (module.transposed) {
      std::vector<kernels::Bf16> run(rows);
      for (size_t column = 0; column < columns; ++column) {
        tensor.read((block.first_column + column) * module.rows + block.first_row, run);
        for (size_t row = 0; row < rows; ++row) out[row * columns + column] = run[row];
      }
    } else {
      for (size_t row = 0; row < rows; ++row) {
        tensor.read((block.first_row + row) * module.columns + block.first_column,
                    out.subspan(row * columns, columns));
      }
    }
    files_.count_read(out.size_bytes());
  }

  void read_stored_packed(const Module& module, const Block& block, std::span<uint8_t> codes,
                          std::span<float> scales) const override {
    packed_.at(module.path).read(block, codes, scales);
    files_.count_read(codes.size());
  }

  TensorFiles files_;
  // By module.
  std::map<std::string, TensorView> weights_;
  std::map<std::string, TensorView> biases_;
  std::map<std::string, PackedTensor> packed_;
};

}  // namespace

std::unique_ptr<Weights> open_checkpoint(const std::filesystem::path& folder,
                                         const Architecture& architecture) {
  return std::make_unique<Checkpoint>(folder, architecture);
}

}  // namespace troupe
