#include <algorithm>
#include <array>
#include <cstdlib>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "kernels/cuda/attender.h"
#include "kernels/cuda/expert_mixer.h"
#include "kernels/cuda/graphs.h"
#include "kernels/cuda/group.h"
#include "kernels/cuda/host_arena.h"
#include "kernels/cuda/pool.h"
#include "kernels/cuda/projections.h"
#include "kernels/cuda/step_results.h"
#include "kernels/cuda/step_trace.h"
#include "kernels/cuda/weight_loader.h"
#include "kernels/cuda_module.h"

namespace troupe::kernels::cuda {
namespace {

bool switched_off(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && std::string_view(value) == "0";
}

// These settings and the plan decide which graph a step records or replays. NCCL needs all shards to decide
// alike, whatever their GPUs, so a group takes its leader's settings.
struct GraphSettings {
  int multiprocessors;  // over which keys are split
  int enabled;
};

// What a step in flight has to itself.
struct Flight {
  HostResults results;
  Staging staging;
  Staging masks;
  Event done = make_event(cudaEventDisableTiming | cudaEventBlockingSync);
};

class CudaBackend final : public Backend {
 public:
  // The device is current.
  explicit CudaBackend(const BackendOptions& options)
      : device_(options.device),
        shard_(options.shard),
        capacity_(options),
        arena_(std::make_shared<HostArena>(device_)),
        loader_(std::in_place, stream()),
        projections_(capacity_, packed_, multiprocessors_, stream(), !switched_off("TROUPE_CUDA_OVERLAP")),
        attender_(capacity_, stream()) {
    const size_t samples = capacity_.sample_rows;
    sampled_rows_ = allocate_zeros<Bf16>(samples * capacity_.hidden, stream());
    logits_ = allocate_zeros<float>(samples * capacity_.most_logits, stream());
    if (capacity_.experts.count > 0) experts_.emplace(capacity_, packed_, stream());
    if (const char* path = std::getenv("TROUPE_CUDA_TRACE")) trace_.emplace(path, device_);
  }

  ~CudaBackend() override {
    cudaSetDevice(device_);
    drop_steps();
    if (pool_) cudaStreamSynchronize(pool_->stream());
  }

  std::shared_ptr<const Matrix> load_matrix(int outputs, int inputs, const RowReader& read) override {
    select_device();
    return loader_.value().matrix(outputs, inputs, read);
  }

  std::shared_ptr<const Matrix> load_packed(const PackedMatrix& matrix, const PackedReader& read) override {
    select_device();
    return loader_.value().packed(matrix, read);
  }

  std::shared_ptr<const Vector> load_vector(std::span<const float> values) override {
    select_device();
    return loader_.value().vector(values);
  }

  std::unique_ptr<Activations> make_activations(int width) override {
    select_device();
    auto rows = std::make_unique<DeviceRows>();
    rows->width = width;
    rows->values = allocate_zeros<Bf16>(static_cast<size_t>(capacity_.rows) * width, stream());
    projections_.make_room(width);
    return rows;
  }

  MemoryInfo memory() const override {
    select_device();
    MemoryInfo info;
    check(cudaMemGetInfo(&info.free_bytes, &info.total_bytes), "asking for the GPU's memory");
    return info;
  }

  size_t page_bytes() const override { return capacity_.page_bytes(); }

  void create_pool(int pages) override {
    select_device();
    synchronize(stream());
    loader_.reset();
    pool_.emplace(device_, pages, page_bytes());
  }

  void join_group(std::shared_ptr<Peers> peers) override {
    select_device();
    drop_steps();
    // All shards begin with new tables, so that theirs grow, and void their graphs, in the same step.
    buffers_ = {};
    peers->broadcast(std::as_writable_bytes(std::span(&graph_settings_, 1)));
    const auto group = std::make_shared<Group>();
    set_group(group);
    group->connect(std::move(peers), shard_, device_);
  }

  void abort_group() override {
    const std::lock_guard lock(group_mutex_);
    if (group_) group_->abort();
  }

  HostBytes allocate_host(size_t bytes) override { return arena_->allocate(bytes); }

  void start_copy(std::span<const std::byte> source, std::span<const PageId> pages) override {
    select_device();
    pool_.value().start_copy(source, pages);
  }

  uint64_t finished_copies() override {
    select_device();
    return pool_ ? pool_->finished_copies() : 0;
  }

  DirectPages& direct_pages() override { return pool_.value(); }

  bool asynchronous() const override { return true; }

  void submit(const StepPlan& plan, const std::function<void()>& forward) override {
    if (submitted_ - collected_ == flights_.size())
      throw std::runtime_error("two steps are already in flight");
    if (group_) group_->require_intact();
    select_device();
    Flight& flight = flights_[submitted_ % flights_.size()];
    const StepTables tables(plan, capacity_, graph_settings_.multiprocessors);
    if (trace_) trace_->begin(plan, stream());
    const StepArrays arrays = buffers_.upload(plan, tables, flight.staging, stream());
    if (arrays.moved) graphs_.clear();
    if (tables.has_pending_tokens)
      resolve_pending_tokens({arrays.tokens, tables.shape.rows, results_.choices.get()}, stream());

    const Step step{tables,
                    arrays,
                    {arrays.tokens, arrays.pages, arrays.site_flags, pool_.value().data(),
                     static_cast<uint32_t>(page_bytes() / kTileBytes)}};
    const auto launch_all = [&] {
      step_ = &step;
      forward();
      projections_.finish(step);
      step_ = nullptr;
    };
    if (graph_settings_.enabled && tables.shape.recordable()) {
      graphs_.run(tables.shape, stream(), launch_all);
    } else {
      launch_all();
    }
    flight.results.expect(plan, tables);
    // Pooled rows are rare, and stay out of the graphs so that they add no shapes.
    if (!plan.pooled.empty()) {
      pool_rows({step.view, arrays.pooled, last_hidden_, capacity_.hidden, head_site_, results_.values.get()},
                static_cast<int>(plan.pooled.size()), stream());
    }
    if (tables.shape.masked) {
      unmasked_ = tables.shape;
    } else {
      send_results(tables.shape);
    }
  }

  void apply_masks(std::span<const MaskWord> masks) override {
    if (!unmasked_) throw std::runtime_error("no step awaits masks");
    const StepShape shape = *std::exchange(unmasked_, std::nullopt);
    select_device();
    SampleArgs args = sample_args_for(shape);
    args.masks = mask_buffers_.upload(masks, flights_[submitted_ % flights_.size()].masks, stream());
    sample_rows(args, shape.sample_rows, stream());
    send_results(shape);
  }

  std::vector<SampleResult> collect() override {
    if (submitted_ == collected_) throw std::runtime_error("no step is in flight");
    select_device();
    const Flight& flight = flights_[collected_++ % flights_.size()];
    if (group_) {
      group_->await(flight.done.get());
    } else {
      check(cudaEventSynchronize(flight.done.get()), "running a step");
    }
    if (trace_) trace_->write_oldest();
    return flight.results.read();
  }

  void embed(const Embedding& tokens, Activations& out) override { look_up(tokens, false, on_device(out)); }

  void add_positions(const Embedding& positions, Activations& rows) override {
    look_up(positions, true, on_device(rows));
  }

  void norm(const Norm& norm, Activations& in, Activations& out) override {
    normalise(norm, in, nullptr, out);
  }

  void add_norm(const Norm& norm, Activations& branch, Activations& residual, Activations& out) override {
    normalise(norm, branch, on_device(residual).values.get(), out);
  }

  void linear(const Linear& linear, Activations& in, Activations& out) override {
    projections_.start(*step_, linear, on_device(in), on_device(out));
  }

  void all_reduce(Activations& rows) override {
    projections_.finish(*step_);
    const DeviceRows& summed = on_device(rows);
    group().all_reduce(summed.values.get(), static_cast<size_t>(step_->shape().rows) * summed.width,
                       CUDA_R_16BF, stream());
  }

  void attend(const Attention& attention, Activations& qkv, Activations& out) override {
    if (attention.gated) projections_.finish(*step_);
    const RowSource source = projections_.read(*step_, on_device(qkv));
    if (attention.joint_norms) {
      float* means = attender_.measure(*step_, source, shard_.count);
      if (shard_.count > 1) group().all_reduce(means, 2 * step_->shape().rows, CUDA_R_32F, stream());
    }
    attender_.attend(*step_, attention, source, on_device(out));
  }

  void recur(const Recurrence& recurrence, Activations& projected, Activations& rates, Activations& convolved,
             Activations& out) override {
    projections_.finish(*step_);
    const Bf16* first_rate = on_device(rates).values.get();
    run_recurrence(
        {step_->view, step_->arrays.slices.slices, capacity_.recurrent, recurrence.layer,
         floats_of(recurrence.convolution), floats_of(recurrence.decay), floats_of(recurrence.step_bias),
         view_of(recurrence.norm), on_device(projected).values.get(), first_rate + recurrence.first_a,
         first_rate + recurrence.first_b, on_device(rates).width, on_device(convolved).values.get(),
         on_device(out).values.get()},
        step_->shape().rows, step_->shape().slices, stream());
  }

  void activate(Activation function, Activations& in, Activations& out) override {
    projections_.activate(*step_, function, on_device(in), on_device(out));
  }

  void mix_experts(const Experts& experts, Activations& scores, Activations& in, Activations& out) override {
    projections_.finish(*step_);
    experts_.value().mix(*step_, experts, on_device(scores), on_device(in), on_device(out));
  }

  void gate_layer_input(const LayerInput& input, Activations& gates, Activations& projected,
                        Activations& embedded, Activations& out) override {
    gate_layer_input_rows({step_->view, projections_.read(*step_, on_device(gates)), input.activation,
                           view_of(input.norm), on_device(projected).values.get() + input.first_column,
                           on_device(embedded).values.get() + input.first_column, on_device(embedded).width,
                           on_device(out).values.get()},
                          step_->shape().rows, stream());
  }

  void sample(const Head& head, Activations& hidden) override {
    projections_.finish(*step_);
    const int rows = step_->shape().sample_rows;
    const DeviceRows& from = on_device(hidden);
    last_hidden_ = from.values.get();
    head_site_ = head.linear.parts.at(0).site;
    if (rows == 0) return;
    const DeviceMatrix& weight = on_device(*head.linear.weight);
    const StepArrays& arrays = step_->arrays;
    gather_rows({from.values.get() + head.first_input, from.width, arrays.samples, sampled_rows_.get(),
                 weight.inputs, rows},
                stream());
    projections_.compute_logits(*step_, head.linear, sampled_rows_.get(), logits_.get());

    SampleArgs args{.step = step_->view,
                    .samples = arrays.samples,
                    .adjustments = arrays.adjustments,
                    .logits = logits_.get(),
                    .stride = step_->shape().logit_stride,
                    .base_vocab = weight.outputs,
                    .bias = floats_of(head.linear.bias),
                    .site = head_site_,
                    .scale = head.scale,
                    .soft_cap = head.soft_cap,
                    .results = results_.choices.get(),
                    .top = results_.top.get()};
    if (shard_.count > 1) {
      finish_logits(args, rows, stream());
      group().all_reduce(args.logits, static_cast<size_t>(rows) * args.stride, CUDA_R_32F, stream());
      args.finished = true;
    }
    sample_args_ = args;
    if (!step_->shape().masked) sample_rows(args, rows, stream());
  }

 private:
  cudaStream_t stream() const { return stream_.get(); }
  // The current device belongs to the thread, and callers change threads.
  void select_device() const { check(cudaSetDevice(device_), "selecting the GPU"); }

  Group& group() const {
    if (!group_) throw std::runtime_error("a shard must join its group before its first step");
    return *group_;
  }

  // The old group ends after the lock is released.
  void set_group(std::shared_ptr<Group> group) {
    const std::lock_guard lock(group_mutex_);
    group_.swap(group);
  }

  // The collectives are aborted first, or the stream might never drain. NCCL's abort then waits until the
  // graphs are destroyed.
  void drop_steps() {
    if (group_) group_->abort();
    graphs_.clear();
    projections_.reset();
    cudaStreamSynchronize(stream());
    set_group(nullptr);
    collected_ = submitted_;
    unmasked_.reset();
    if (trace_) trace_->drop_steps();
  }

  // Of the arguments, only the stride depends on the shape.
  SampleArgs sample_args_for(const StepShape& shape) const {
    SampleArgs args = sample_args_;
    args.stride = shape.logit_stride;
    return args;
  }

  void send_results(const StepShape& shape) {
    const Flight& flight = flights_[submitted_++ % flights_.size()];
    if (flight.results.has_processed_rows())
      score_processed_rows(sample_args_for(shape), shape.sample_rows, stream());
    flight.results.send(results_, stream());
    if (trace_) trace_->end(stream());
    record(flight.done, stream());
  }

  void look_up(const Embedding& embedding, bool positions, DeviceRows& out) {
    projections_.finish(*step_);
    const DeviceMatrix& table = on_device(*embedding.table);
    embed_rows({step_->view, table.values.get(), table.outputs, table.inputs, embedding.first_column,
                out.width, embedding.site, embedding.scale, positions, out.values.get()},
               step_->shape().rows, stream());
  }

  void normalise(const Norm& norm, Activations& in, Bf16* residual, Activations& out) {
    norm_rows({step_->view, projections_.read(*step_, on_device(in)), residual, view_of(norm),
               on_device(out).values.get(), norm.residual_scale},
              step_->shape().rows, stream());
  }

  int device_;
  Shard shard_;
  int multiprocessors_ = device_attribute(cudaDevAttrMultiProcessorCount);
  GraphSettings graph_settings_{multiprocessors_, !switched_off("TROUPE_CUDA_GRAPHS")};
  Capacity capacity_;
  Stream stream_ = make_stream();
  std::shared_ptr<HostArena> arena_;
  std::optional<WeightLoader> loader_;
  std::optional<Pool> pool_;
  std::mutex group_mutex_;  // for abort_group; the steps' thread is the only one to change group_
  std::shared_ptr<Group> group_;

  PackedProducts packed_{capacity_, stream()};
  Projections projections_;
  Attender attender_;
  std::optional<ExpertMixer> experts_;

  DeviceArray<Bf16> sampled_rows_;
  DeviceArray<float> logits_;
  DeviceResults results_{capacity_, stream()};

  StepBuffers buffers_;
  StepBuffers mask_buffers_;
  // What sample() was last given. A replayed graph doesn't call it.
  SampleArgs sample_args_{};
  const Bf16* last_hidden_ = nullptr;
  int head_site_ = kNoSite;
  std::optional<StepShape> unmasked_;  // of the step that awaits its masks
  Graphs graphs_;
  std::array<Flight, 2> flights_{Flight{HostResults(capacity_)}, Flight{HostResults(capacity_)}};
  uint64_t submitted_ = 0;
  uint64_t collected_ = 0;
  const Step* step_ = nullptr;  // during `forward`
  std::optional<StepTrace> trace_;
};

void open_gpu(const BackendOptions& options) {
  const std::string name = "cuda:" + std::to_string(options.device);
  const int count = troupe_cuda_device_count();
  if (options.device < 0 || options.device >= count) {
    throw std::runtime_error("there is no " + name + "; the number of GPUs here is " + std::to_string(count));
  }
  check(cudaSetDevice(options.device), "selecting the GPU");
  if (device_attribute(cudaDevAttrComputeCapabilityMajor) < 8) {
    throw std::runtime_error(name + " is too old: bf16 needs compute capability 8.0 or later");
  }
  if (options.shape.hidden > kMaxNormWidth) {
    throw std::runtime_error("on a GPU, hidden_size may be at most " + std::to_string(kMaxNormWidth));
  }
}

}  // namespace
}  // namespace troupe::kernels::cuda

int troupe_cuda_device_count() {
  int driver_version = 0;
  cudaDriverGetVersion(&driver_version);
  if (driver_version == 0) throw std::runtime_error("no NVIDIA driver is installed");
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorNoDevice) return 0;
  troupe::kernels::cuda::check(status, "counting GPUs");
  return count;
}

troupe::kernels::Backend* troupe_cuda_create(const troupe::kernels::BackendOptions* options) {
  troupe::kernels::cuda::open_gpu(*options);
  return new troupe::kernels::cuda::CudaBackend(*options);
}
