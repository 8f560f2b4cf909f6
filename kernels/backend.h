#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <vector>

#include "kernels/layers.h"
#include "kernels/model_shape.h"
#include "kernels/packing.h"
#include "kernels/peers.h"
#include "kernels/step.h"

namespace troupe::kernels {

class DirectPages;

// An adapter's vocabulary may exceed the base's by this many tokens.
inline constexpr int kMaxAddedTokens = 32768;

// The most that a plan may hold.
struct StepLimits {
  int tokens = 0;
  int slices = 0;
  int samples = 0;  // also the most tokens of a step that has a draft
};

struct BackendOptions {
  ModelShape shape;
  StepLimits limits;
  int device = 0;   // which GPU
  int threads = 0;  // for the CPU back end; 0: one for each core that the process may use
  // For the CPU back end, if the machine has other workers: how many cores they take before this one's.
  std::optional<int> first_core;
  Shard shard;
  // The most inputs of any matrix that load_packed will get, and whether any of those has an input order.
  int packed_inputs = 0;
  bool reorders_inputs = false;
  KvType kv_type = KvType::bf16;
};

struct MemoryInfo {
  size_t total_bytes = 0;
  size_t free_bytes = 0;
};

// Fills `rows`, row-major, with the matrix's rows from `first_row` on.
using RowReader = std::function<void(int first_row, std::span<Bf16> rows)>;

// The same for packed weights.
using PackedReader = std::function<void(int first_row, PackedRows& rows)>;

// Host memory, aligned to 64 bytes, that a device copies from at full speed. It may outlive its back end.
using HostBytes = std::shared_ptr<std::byte[]>;

// One device. A single thread at a time calls it, but for allocate_host and direct_pages. Failures are
// std::runtime_error. The same plan on the same pool gives the same bits. Resources must not outlive it.
class Backend {
 public:
  virtual ~Backend() = default;

  // Setting up: weights and activations first, then the pool, once.

  virtual std::shared_ptr<const Matrix> load_matrix(int outputs, int inputs, const RowReader& read) = 0;
  // Only linear() and mix_experts() can use the result.
  virtual std::shared_ptr<const Matrix> load_packed(const PackedMatrix& matrix, const PackedReader& read) = 0;
  virtual std::shared_ptr<const Vector> load_vector(std::span<const float> values) = 0;
  virtual std::unique_ptr<Activations> make_activations(int width) = 0;
  virtual MemoryInfo memory() const = 0;
  // kPageTokens of KV in one cache group's layers; a multiple of kTileBytes.
  virtual size_t page_bytes() const = 0;
  // Pages are reused without clearing: past a slice's end they may hold anything, NaN included.
  virtual void create_pool(int pages) = 0;

  // Tensor parallel. A shard joins before its first step, and again after its group broke, which drops the
  // steps that were not collected. All shards then submit the same plans.

  virtual void join_group(std::shared_ptr<Peers> peers) = 0;
  // Any thread may call it. Ends the collectives that don't go through Peers, so that a call that waits for
  // a dead shard throws.
  virtual void abort_group() {}

  // Bringing packs into the pool, beside the running step.

  virtual HostBytes allocate_host(size_t bytes) = 0;
  // Copies finish in the order of their start. `source` stays valid until then.
  virtual void start_copy(std::span<const std::byte> source, std::span<const PageId> pages) = 0;
  // How many copies have finished since the back end was made.
  virtual uint64_t finished_copies() = 0;
  virtual DirectPages& direct_pages() = 0;

  // Running steps. Two may be submitted and not yet collected; they run and are collected in order.

  // False if submit() does the work itself, so that nothing is gained by launching ahead.
  virtual bool asynchronous() const = 0;
  // `forward` calls the operations below, the same ones with the same operands each time, and sample()
  // last. A back end may therefore replay a recording in place of calling it.
  virtual void submit(const StepPlan& plan, const std::function<void()>& forward) = 0;
  // A step whose plan awaits masks stops short of choosing, and this call ends it. Between the two only the
  // step before may be collected, so masks can depend on its tokens and be made during the forward pass.
  virtual void apply_masks(std::span<const MaskWord> masks) = 0;
  // Waits for the oldest step. One result for each of its samples, and then for each of its pooled rows.
  virtual std::vector<SampleResult> collect() = 0;

  // Operations on the step's tokens. Each applies the changes of each token's adapter (pack_layout.h).

  virtual void embed(const Embedding& tokens, Activations& out) = 0;
  virtual void add_positions(const Embedding& positions, Activations& rows) = 0;
  // `out` may be `in`.
  virtual void norm(const Norm& norm, Activations& in, Activations& out) = 0;
  // residual = (residual + branch) * norm.residual_scale; out = norm(residual). `out` may be `residual`.
  virtual void add_norm(const Norm& norm, Activations& branch, Activations& residual, Activations& out) = 0;
  // If the next operation reads `out`, no later one may. A back end can thus leave it to that operation to
  // add the bias and the adapters' changes as it reads.
  virtual void linear(const Linear& linear, Activations& in, Activations& out) = 0;
  // Sums the rows over a group of several shards, the adapters' updates included.
  virtual void all_reduce(Activations& rows) = 0;
  // A row of `qkv` is the gates, if any, then the query, key and value heads. It may be overwritten.
  virtual void attend(const Attention& attention, Activations& qkv, Activations& out) = 0;
  // A row of `projected` is the query, key and value heads, then a gate for each element of the values.
  // `convolved` is room for the first three.
  virtual void recur(const Recurrence& recurrence, Activations& projected, Activations& rates,
                     Activations& convolved, Activations& out) = 0;
  // If `in` is twice as wide as `out`, a row is [gate, up] and out = f(gate) * up. Otherwise out = f(in).
  virtual void activate(Activation function, Activations& in, Activations& out) = 0;
  // Passes each row through the experts with the highest `scores`, and weighs their results. The lower index
  // wins a tie.
  virtual void mix_experts(const Experts& experts, Activations& scores, Activations& in,
                           Activations& out) = 0;
  // out = f(gates) * (norm(projected) + embedded) / sqrt(2), over the layer's columns of those two
  virtual void gate_layer_input(const LayerInput& input, Activations& gates, Activations& projected,
                                Activations& embedded, Activations& out) = 0;
  // Computes the logits of the plan's samples from the normed `hidden`, and chooses or scores.
  // A group sums its shards' logits before the soft cap. The pooled rows are read from `hidden` too.
  virtual void sample(const Head& head, Activations& hidden) = 0;
};

}  // namespace troupe::kernels
