#include "tests/kernels/plain_model.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/random.h"

namespace troupe::kernels::conformance {
namespace {

std::vector<float> random_around(float mean, float deviation, int count, uint64_t seed) {
  std::vector<float> values = random_table(1, count, deviation, seed).values;
  for (float& value : values) value += mean;
  return values;
}

// Keeps outputs about as large as inputs.
float unit_gain(int inputs) { return 1 / std::sqrt(static_cast<float>(inputs)); }

// The same for all modules of one width, so that they can be fused.
std::vector<int32_t> scattered_inputs(int columns) {
  std::vector<int32_t> order(columns + kLargestGroup, -1);
  std::iota(order.begin(), order.begin() + columns, 0);
  for (size_t i = 1; i < order.size(); ++i) std::swap(order[i], order[mix_bits(i) % (i + 1)]);
  return order;
}

// As near as its type can hold it.
float representable(float scale, ScaleType type) {
  if (type == ScaleType::e8m0) return std::exp2(std::round(std::log2(scale)));
  return type == ScaleType::e4m3  ? fp8_to_float(to_fp8(scale))
         : type == ScaleType::f16 ? to_float(to_bf16(scale))
                                  : scale;
}

// Replaces the weight by random codes, of which every one but NaN occurs, and random scales.
void make_packed(PlainModule& module, const ModelSpec& spec, uint64_t seed) {
  Table& weight = module.weight;
  if (spec.reordered) module.input_order = scattered_inputs(weight.columns);
  const int inputs = spec.reordered ? static_cast<int>(module.input_order.size()) : weight.columns;
  Packing packing = spec.packing;
  packing.group = std::gcd(packing.group, inputs);
  PackedRows& rows = module.packed.emplace(packing, weight.rows, inputs);
  const int count = 1 << packing.code_bits();
  std::ranges::transform(random_tokens(rows.codes.size(), count, seed), rows.codes.begin(), [&](int code) {
    return packing.codes == Codes::fp8 && code % 128 == kFp8Nan ? 0 : code;
  });
  if (packing.has_zero_points())
    std::ranges::copy(random_tokens(rows.scales.size(), count, seed + 1), rows.zero_points.begin());
  rows.scales = random_around(1, 0.3F, rows.scales.size(), seed);
  for (float& scale : rows.scales) scale = representable(scale, packing.scale_type);
  const float deviation = packing.codes == Codes::nf4 ? 0.5F : packing.code_bits() == 4 ? 5 : 100;
  const float factor = unit_gain(weight.columns) / deviation;
  rows.factors = random_around(factor, factor / 4, weight.rows, seed + 2);

  for (size_t i = 0; i < rows.codes.size(); ++i) {
    const int column = spec.reordered ? module.input_order[i % inputs] : static_cast<int>(i % inputs);
    const size_t group = i / packing.group;
    if (column < 0) continue;
    weight.values[i / inputs * weight.columns + column] =
        (code_value(packing.codes, rows.codes[i]) - rows.zero_points[group]) * rows.scales[group] *
        rows.factors[i / inputs];
  }
}

void add_low_rank(PlainChange& change, int rank, int inputs, int outputs, float deviation, uint64_t seed) {
  change.down = random_table(rank, inputs, deviation, seed);
  change.up = random_table(outputs, rank, unit_gain(rank), seed + 1);
  change.scale = 0.6F;
}

}  // namespace

std::vector<Packing> every_packing() {
  return {kNf4, kFp8, kNvfp4, kMxfp4, integers(4, 128), integers(4, 16), integers(8, 128), integers(8, 32)};
}

Table random_table(int rows, int columns, float deviation, uint64_t seed) {
  Table table{rows, columns, std::vector<float>(static_cast<size_t>(rows) * columns)};
  const uint64_t key = mix_bits(seed);
  const float range = deviation * std::sqrt(12.0F);
  int index = 0;
  for (float& value : table.values)
    value = to_float(to_bf16((sampling_uniform(key, index++) - 0.5F) * range));
  return table;
}

std::vector<TokenId> random_tokens(int count, int vocab, uint64_t seed) {
  std::vector<TokenId> tokens(count);
  for (int i = 0; i < count; ++i) tokens[i] = mix_bits(sampling_key(seed, i)) % vocab;
  return tokens;
}

PlainModel::PlainModel(const ModelSpec& spec) : spec(spec) {
  const auto add = [&](Role role, int rows, int columns) {
    const uint64_t seed = 2 * modules.size();
    const float deviation = role == Role::embedding ? 1 : unit_gain(columns);
    PlainModule module{role, random_table(rows, columns, deviation, seed)};
    if (role == Role::norm) module.weight.values = random_around(1, 0.2F, columns, seed);
    if (role == Role::linear && spec.packing.packed()) make_packed(module, spec, seed);
    const bool biased =
        role == Role::norm ? spec.norm == NormKind::layer : spec.biases && role != Role::embedding;
    if (biased) module.bias = random_around(0, 0.3F, role == Role::norm ? columns : rows, seed + 1);
    modules.push_back(module);
  };
  add(Role::embedding, spec.vocab, spec.hidden);
  add(Role::embedding, kPositions, spec.hidden);
  add(Role::norm, 1, spec.hidden);
  add(Role::head, spec.vocab, spec.hidden);
  for (int layer = 0; layer < spec.layers; ++layer) {
    add(Role::norm, 1, spec.hidden);
    for (const int heads : {spec.heads, spec.kv_heads, spec.kv_heads}) {
      add(Role::linear, heads * spec.head_size, spec.hidden);
    }
    add(Role::norm, 1, spec.head_size);
    add(Role::norm, 1, spec.head_size);
    add(Role::linear, spec.hidden, spec.heads * spec.head_size);
    add(Role::norm, 1, spec.hidden);
    add(Role::norm, 1, spec.hidden);
    add(Role::linear, spec.intermediate, spec.hidden);
    add(Role::linear, spec.intermediate, spec.hidden);
    add(Role::linear, spec.hidden, spec.intermediate);
  }
}

std::vector<float> PlainModel::frequencies(bool long_rope) const {
  const int half = (spec.head_size - spec.unrotated) / 2;
  std::vector<float> values(half);
  for (int i = 0; i < half; ++i) values[i] = std::pow(100.0, -1.0 * i / half) / (long_rope ? 3 : 1);
  return values;
}

// Twice the usual, so that a token attends to few others and a wrong one shows.
float PlainModel::attention_scale() const { return 2 * unit_gain(spec.head_size); }

// No two are alike, so that a wrong one shows.
float PlainModel::kv_scale(int kv_head, bool values) const {
  return spec.kv_scales ? (values ? 0.013F : 0.031F) * (1 + 2 * kv_head) : 1;
}

PlainAdapter::PlainAdapter(const PlainModel& model, const AdapterSpec& spec, uint64_t seed)
    : vocab(model.spec.vocab + spec.added_tokens), changes(model.modules.size()) {
  const int hidden = model.spec.hidden;
  int linears = 0;
  for (int site = 0; site < std::ssize(changes); ++site) {
    const PlainModule& module = model.modules[site];
    const Table& weight = module.weight;
    PlainChange& change = changes[site];
    const uint64_t key = sampling_key(seed, site);
    const int outputs = module.role == Role::linear ? weight.rows
                        : site == kHeadSite         ? vocab
                                                    : weight.columns;

    if (module.role == Role::norm) {
      if (spec.norms) change.gain = random_around(1, 0.4F, outputs, key);
      if (spec.norms && !module.bias.empty()) change.shift = random_around(0, 0.3F, outputs, key + 1);
      continue;
    }
    if (module.role == Role::embedding) {
      const int entries = site == kEmbeddingSite ? vocab : kPositions;
      if (spec.table_rank) add_low_rank(change, spec.table_rank, entries, outputs, 1, key);
    } else {
      const int rank = site == kHeadSite ? spec.table_rank : linears++ % spec.every == 0 ? spec.rank : 0;
      if (rank) add_low_rank(change, rank, weight.columns, outputs, unit_gain(weight.columns), key);
      if (spec.shifts) change.shift = random_around(0, 0.3F, outputs, key + 2);
    }
    if (spec.gains && change.down.rows) change.gain = random_around(1, 0.3F, outputs, key + 3);

    if (site != kEmbeddingSite && site != kHeadSite) continue;
    for (int id = 0; id < vocab; ++id) {
      if (id >= model.spec.vocab || (spec.replace_every && id % spec.replace_every == 0))
        change.row_ids.push_back(id);
    }
    change.rows =
        random_table(change.row_ids.size(), hidden, site == kHeadSite ? unit_gain(hidden) : 1, key + 4);
  }
}

PackWriter PlainAdapter::pack() const {
  PackWriter writer(changes.size(), vocab);
  for (int site = 0; site < std::ssize(changes); ++site) {
    const PlainChange& change = changes[site];
    if (change.down.rows)
      writer.set_low_rank(site, change.down.rows, change.scale, change.down.values, change.up.values);
    if (!change.gain.empty()) writer.site(site).gain = writer.add_floats(change.gain);
    if (!change.shift.empty()) writer.site(site).shift = writer.add_floats(change.shift);
    if (change.row_ids.empty()) continue;
    std::vector<Bf16> rows(change.rows.values.size());
    for (size_t i = 0; i < rows.size(); ++i) rows[i] = to_bf16(change.rows.values[i]);
    writer.site(site).row_count = change.row_ids.size();
    writer.site(site).row_ids = writer.add_ids(change.row_ids);
    writer.site(site).rows = writer.add_rows(rows, change.rows.columns);
  }
  return writer;
}

}  // namespace troupe::kernels::conformance
