#include "runtime/model/decoder.h"

#include <algorithm>
#include <cmath>

#include "runtime/model/operand_loader.h"

namespace troupe {
namespace {

int outputs_of(const Sharding& sharding, const std::vector<int>& sites) {
  int sum = 0;
  for (const int site : sites) sum += sharding.sites[site].row_count();
  return sum;
}

}  // namespace

void Decoder::forward() {
  backend_.embed(embedding_, *residual_);
  sum_over_shards(*residual_);
  if (positions_) backend_.add_positions(*positions_, *residual_);
  if (layer_embedding_) {
    backend_.embed(layer_embedding_->table, *layer_embedding_->embedded);
    sum_over_shards(*layer_embedding_->embedded);
    backend_.linear(layer_embedding_->projection, *residual_, *layer_embedding_->projected);
  }
  backend_.norm(first_norm_, *residual_, *normed_);

  for (const Layer& layer : layers_) {
    mix(layer);
    if (layer.post_mixer_norm) backend_.norm(*layer.post_mixer_norm, *branch_, *branch_);
    backend_.add_norm(layer.mlp_norm, *branch_, *residual_, *normed_);

    feed_forward(layer);
    if (layer.post_mlp_norm) backend_.norm(*layer.post_mlp_norm, *branch_, *branch_);
    if (layer.own_input) {
      backend_.add_norm({}, *branch_, *residual_, *normed_);
      gate_own_input(*layer.own_input);
    }
    backend_.add_norm(layer.next_norm, *branch_, *residual_, *normed_);
  }
  backend_.sample(head_, *normed_);
}

void Decoder::sum_over_shards(kernels::Activations& rows) {
  if (sharded_) backend_.all_reduce(rows);
}

void Decoder::mix(const Layer& layer) {
  const Sublayer& mixer = layer.mixer;
  backend_.linear(mixer.in, *normed_, *mixer.wide);
  if (layer.attention) {
    backend_.attend(*layer.attention, *mixer.wide, *mixer.narrow);
  } else {
    const auto& [recurrence, rates, convolved] = *layer.recurrent;
    backend_.linear(rates.linear, *normed_, *rates.scores);
    backend_.recur(recurrence, *mixer.wide, *rates.scores, *convolved, *mixer.narrow);
  }
  backend_.linear(mixer.out, *mixer.narrow, *branch_);
  sum_over_shards(*branch_);
}

void Decoder::feed_forward(const Layer& layer) {
  if (layer.mlp) {
    backend_.linear(layer.mlp->in, *normed_, *layer.mlp->wide);
    backend_.activate(activation_, *layer.mlp->wide, *layer.mlp->narrow);
    backend_.linear(layer.mlp->out, *layer.mlp->narrow, *branch_);
  }
  if (layer.routed && !layer.routed->beside_mlp) {
    const Scorer& router = layer.routed->router;
    backend_.linear(router.linear, *normed_, *router.scores);
    backend_.mix_experts(layer.routed->experts, *router.scores, *normed_, *branch_);
  }
  sum_over_shards(*branch_);
  if (layer.routed && layer.routed->beside_mlp) add_experts_beside(*layer.routed);
}

void Decoder::add_experts_beside(const RoutedExperts& routed) {
  const BesideNorms& norms = *routed.beside_mlp;
  backend_.norm(norms.mlp, *branch_, *branch_);
  backend_.norm(norms.router, *residual_, *normed_);
  backend_.linear(routed.router.linear, *normed_, *routed.router.scores);
  backend_.norm(norms.in, *residual_, *normed_);
  backend_.mix_experts(routed.experts, *routed.router.scores, *normed_, *beside_);
  sum_over_shards(*beside_);
  backend_.norm(norms.out, *beside_, *beside_);
  backend_.add_norm({}, *beside_, *branch_, *branch_);
}

void Decoder::gate_own_input(const OwnInput& own) {
  const Sublayer& sublayer = own.sublayer;
  backend_.linear(sublayer.in, *normed_, *sublayer.wide);
  backend_.gate_layer_input(own.input, *sublayer.wide, *layer_embedding_->projected,
                            *layer_embedding_->embedded, *sublayer.narrow);
  backend_.linear(sublayer.out, *sublayer.narrow, *branch_);
  backend_.norm(own.post_norm, *branch_, *branch_);
}

Decoder::Decoder(const Architecture& architecture, const Sharding& sharding, const Weights& weights,
                 kernels::Backend& backend)
    : backend_(backend), sharded_(sharding.shard.count > 1), activation_(architecture.activation) {
  const kernels::ModelShape& shape = sharding.shape;
  for (const BufferKey& key : buffers_for(architecture, sharding))
    buffers_[key] = backend.make_activations(key.second);
  residual_ = buffer(Use::residual, shape.hidden);
  normed_ = buffer(Use::normed, shape.hidden);
  branch_ = buffer(Use::branch, shape.hidden);
  if (buffers_.contains({Use::beside, shape.hidden})) beside_ = buffer(Use::beside, shape.hidden);

  OperandLoader load(architecture, sharding, weights, backend);
  embedding_ = load.table(architecture.embedding, architecture.embedding_scale);
  if (architecture.positions) positions_ = load.table(*architecture.positions, 1);
  if (const auto& sites = architecture.layer_embedding) {
    const int width = shape.layers * shape.layer_input;
    layer_embedding_ = {load.table(sites->table, std::sqrt(static_cast<float>(shape.layer_input))),
                        load.linear({sites->projection}), load.norm(sites->norm),
                        buffer(Use::layers_embedded, width), buffer(Use::layers_projected, width)};
    // The model divides this projection by the root of its inputs. The norm cancels that, but for its
    // epsilon.
    layer_embedding_->norm.epsilon *= static_cast<float>(shape.hidden);
  }
  first_norm_ = load.norm_if_any(architecture.layers.front().mixer_norm).value_or(kernels::Norm{});
  for (int index = 0; index < shape.layers; ++index)
    layers_.push_back(load_layer(architecture, sharding, index, load));
  head_.linear = architecture.tied_head
                     ? kernels::Linear{embedding_.table, nullptr, {{architecture.head, 0, shape.vocab}}}
                     : load.linear({architecture.head});
  head_.soft_cap = architecture.logit_soft_cap;
  head_.scale = architecture.logit_scale;
  head_.first_input = sharding.sites[architecture.head].columns.first;
}

Decoder::Layer Decoder::load_layer(const Architecture& model, const Sharding& sharding, int index,
                                   OperandLoader& load) const {
  const auto sublayer = [&](const std::vector<int>& in, int out) {
    return Sublayer{load.linear(in), load.linear({out}), buffer(Use::wide, outputs_of(sharding, in)),
                    buffer(Use::narrow, sharding.sites[out].columns.count)};
  };
  const auto scorer = [&](const std::vector<int>& sites) {
    return Scorer{load.linear(sites), buffer(Use::scores, outputs_of(sharding, sites))};
  };
  const LayerSites& sites = model.layers[index];
  Layer layer;
  if (sites.attention) {
    layer.mixer = sublayer(sites.attention->qkv, sites.attention->out);
    layer.attention = load.attention(*sites.attention);
  } else {
    const auto earlier = std::ranges::count_if(layers_, [](const Layer& each) { return !each.attention; });
    layer.mixer = sublayer(sites.recurrence->in, sites.recurrence->out);
    layer.recurrent = {load.recurrence(*sites.recurrence, static_cast<int>(earlier)),
                       scorer(sites.recurrence->rates),
                       buffer(Use::convolved, sharding.shape.recurrent.channels())};
  }
  layer.post_mixer_norm = load.norm_if_any(sites.post_mixer_norm);
  layer.mlp_norm = load.norm_if_any(sites.mlp_norm).value_or(kernels::Norm{});
  if (sites.mlp) layer.mlp = sublayer(sites.mlp->in, sites.mlp->out);
  if (sites.experts) layer.routed = {scorer(sites.experts->router), load.experts(*sites.experts)};
  if (sites.experts && sites.experts->beside_mlp) {
    const BesideMlp& beside = *sites.experts->beside_mlp;
    std::vector<float> router_scale = load.parameter(beside.router_scale);
    for (float& value : router_scale) value /= std::sqrt(static_cast<float>(model.shape.hidden));
    layer.routed->beside_mlp = {load.norm(beside.mlp_norm), load.fixed_norm(router_scale),
                                load.norm(beside.in_norm), load.norm(beside.out_norm)};
  }
  layer.post_mlp_norm = load.norm_if_any(sites.post_mlp_norm);
  if (sites.input) {
    layer.own_input = {sublayer({sites.input->gate}, sites.input->out),
                       {model.activation, layer_embedding_->norm, index * model.shape.layer_input},
                       load.norm(sites.input->norm)};
  }
  const bool last = index + 1 == model.shape.layers;
  layer.next_norm = load.norm_if_any(last ? model.final_norm : model.layers[index + 1].mixer_norm)
                        .value_or(kernels::Norm{});
  if (sites.scalar) layer.next_norm.residual_scale = load.parameter(*sites.scalar).front();
  return layer;
}

std::set<Decoder::BufferKey> Decoder::buffers_for(const Architecture& model, const Sharding& sharding) {
  const kernels::ModelShape& shape = sharding.shape;
  std::set<BufferKey> keys = {
      {Use::residual, shape.hidden}, {Use::normed, shape.hidden}, {Use::branch, shape.hidden}};
  const auto add_sublayer = [&](const std::vector<int>& in, int out) {
    keys.insert({{Use::wide, outputs_of(sharding, in)}, {Use::narrow, sharding.sites[out].columns.count}});
  };
  for (const LayerSites& layer : model.layers) {
    if (layer.attention) add_sublayer(layer.attention->qkv, layer.attention->out);
    if (layer.recurrence) {
      add_sublayer(layer.recurrence->in, layer.recurrence->out);
      keys.insert({{Use::scores, outputs_of(sharding, layer.recurrence->rates)},
                   {Use::convolved, shape.recurrent.channels()}});
    }
    if (layer.mlp) add_sublayer(layer.mlp->in, layer.mlp->out);
    if (layer.experts) keys.emplace(Use::scores, outputs_of(sharding, layer.experts->router));
    if (layer.experts && layer.experts->beside_mlp) keys.emplace(Use::beside, shape.hidden);
    if (layer.input) add_sublayer({layer.input->gate}, layer.input->out);
  }
  if (const int width = shape.layers * shape.layer_input; width > 0)
    keys.insert({{Use::layers_embedded, width}, {Use::layers_projected, width}});
  return keys;
}

std::vector<int> Decoder::activation_widths(const Architecture& architecture, const Sharding& sharding) {
  std::vector<int> widths;
  for (const auto& [use, width] : buffers_for(architecture, sharding)) widths.push_back(width);
  return widths;
}

size_t Decoder::weight_bytes(const Architecture& architecture, const Sharding& sharding) {
  size_t bytes = 0;
  const auto rows_of = [&](int site) {
    return size_t{1} * sharding.sites[site].row_count() * architecture.modules[site].matrix_count();
  };
  const auto add_matrix = [&](const std::vector<int>& sites) {
    const auto [packing, reordered, inputs] = matrix_form(architecture, sharding, sites);
    for (const int site : sites)
      bytes += rows_of(site) * (packing.bytes(inputs) + (packing.packed() ? sizeof(float) : 0));
    if (reordered) bytes += sizeof(int32_t) * inputs * architecture.modules[sites.front()].matrix_count();
  };
  add_matrix({architecture.embedding});
  if (architecture.positions) add_matrix({*architecture.positions});
  if (const auto& sites = architecture.layer_embedding) {
    add_matrix({sites->table});
    add_matrix({sites->projection});
  }
  if (!architecture.tied_head) add_matrix({architecture.head});
  for (const LayerSites& layer : architecture.layers) std::ranges::for_each(layer.matrices(), add_matrix);
  for (int site = 0; site < architecture.shape.sites; ++site) {
    const Module& module = architecture.modules[site];
    const int vectors = (module.kind == ModuleKind::norm ? 1 : 0) +
                        (module.has_bias && sharding.sites[site].adds_bias ? 1 : 0);
    bytes += sizeof(float) * vectors * rows_of(site);
  }
  const kernels::RecurrentShape& recurrent = sharding.shape.recurrent;
  return bytes + sizeof(float) * recurrent.layers * kernels::kConvolutionTaps * recurrent.channels();
}

}  // namespace troupe
