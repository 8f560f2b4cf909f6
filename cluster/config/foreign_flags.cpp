// The flags of vLLM 0.32, LoRAX's launcher, LMDeploy 0.16 and Triton that set nothing here, with some that
// earlier releases of vLLM had.

#include "cluster/config/foreign_flags.h"

#include <fmt/format.h>

#include <algorithm>

#include "runtime/common/error.h"
#include "runtime/common/json.h"
#include "runtime/common/letter_case.h"

namespace troupe {
namespace {

using Fate = ServeFlag::Fate;

// Each word of `flags` has one of these forms:
//   --flag       a switch. A refused one passes when it is switched off.
//   --flag=*     it takes one value
//   --flag=...   it takes several
//   --flag=a|b   it takes one value, and is refused unless that is a or b
struct ForeignFlags {
  std::string_view reason;
  std::string_view flags;
};

// These ask for nothing that Troupe lacks. The reason follows "is not needed: ".
constexpr ForeignFlags kUnneeded[] = {
    {"adapters are always on", "--enable-lora"},
    {"adapters of any rank and number share the pool",
     "--max-loras=* --max-lora-rank=* --max-cpu-loras=* --max-active-adapters=* --adapter-memory-fraction=* "
     "--adapter-cycle-time-s=* --max-lora-cls-labels=* --lora-extra-vocab-size=*"},
    {"an adapter applies whole, to every module that it has, as in PEFT",
     "--lora-target-modules=... --fully-sharded-loras --specialize-active-lora "
     "--enable-mixed-moe-lora-format --enable-moe-shared-loras --merge-adapter-weights"},
    {"no code from a model is run", "--trust-remote-code --code-revision=* --model-impl=*"},
    {"a prompt may fill the context, which --max-total-tokens limits", "--max-input-length=*"},
    {"--pool sizes the KV cache",
     "--max-batch-total-tokens=* --cache-max-entry-count=* --block-size=* --swap-space=* "
     "--num-gpu-blocks-override=* --cache-block-seq-len=* --kernel-block-size=* --memory-wiggle-room=* "
     "--kv-offloading-size=* --kv-offloading-backend=* --watermark=* --disable-hybrid-kv-cache-manager"},
    {"the pool arranges prefixes and recurrent states by itself",
     "--prefix-caching-hash-algo=* --prefix-cache-retention-interval=* --prefix-match-unit=* "
     "--prefix-cache-state-budget=* --prefix-cache-decode-state-interval=* --kv-sharing-fast-prefill "
     "--swa-bounded-replay --mamba-cache-dtype=* --mamba-ssm-cache-dtype=* --mamba-block-size=* "
     "--mamba-cache-mode=* --enable-mamba-shared-prefix-checkpoint --enable-mamba-cache-stochastic-rounding "
     "--mamba-cache-philox-rounds=* --use-replayssm --replayssm-buffer-len=*"},
    {"--num-shard says how many", "--sharded=*"},
    {"each whole group of GPUs is a worker, and --devices chooses them",
     "--data-parallel-size=* -dp=* --dp=* --data-parallel-size-local=* -dpl=* --data-parallel-backend=* "
     "-dpb=* --dp-sync-interval=* --disable-nccl-for-dp-synchronization --prefill-schedule-interval=*"},
    {"--tensor-parallel-size divides all of a model, its experts too",
     "--enable-expert-parallel -ep --ep=* --enable-ep-weight-filter --all2all-backend=* --enable-eplb "
     "--eplb-config=* --expert-placement-strategy=* --enable-elastic-ep --elastic-ep-max-dp-size=* "
     "--decode-context-parallel-size=* -dcp=* --cp=* --dcp-comm-backend=* --dcp-q-replicate "
     "--dcp-kv-cache-interleave-size=* --cp-kv-cache-interleave-size=* --enable-hc-sp "
     "--enable-batch-sharded-sampling"},
    {"shards find each other, and are restarted when they fail",
     "--master-addr=* --master-port=* --dist-init-addr=* --shard-uds-path=* --communicator=* "
     "--disable-custom-all-reduce --distributed-timeout-seconds=* --cpu-distributed-timeout-seconds=* "
     "--data-parallel-address=* -dpa=* --data-parallel-rpc-port=* -dpp=* --data-parallel-supervisor-port=* "
     "--dp-supervisor-probe-interval-s=* --dp-supervisor-probe-timeout-s=* "
     "--dp-supervisor-probe-failure-threshold=* --enable-fault-tolerance --fault-tolerance-config=* "
     "--migration-backend=*"},
    {"requests queue until 4,096 wait",
     "--max-concurrent-requests=* --max-num-queued-reqs=* --max-num-queued-tokens=*"},
    {"a request's priority always counts", "--scheduling-policy=*"},
    {"there is one engine",
     "--backend=* --distributed-executor-backend=* --attention-backend=* --attention-config=* -ac=* "
     "--moe-backend=* --linear-backend=* --mamba-backend=* --mamba-ssu-algorithm=* --gdn-prefill-backend=* "
     "--kda-prefill-backend=* --kda-decode-backend=* --sparse-indexer-topk-backend=* --kernel-config=* "
     "--ir-op-priority=* --enable-flashinfer-autotune --disable-cascade-attn --disable-custom-kernels "
     "--disable-sgmv --use-fp64-gumbel --enable-cumem-allocator --guided-decoding-backend=* "
     "--use-v2-block-manager"},
    {"the engine chooses how to run a step",
     "--enforce-eager --eager --eager-mode --compile --compile-max-batch-size=* --compile-max-rank=* "
     "--compile-batch-size=* --compilation-config=* -cc=* --optimization-level=* -O=* --performance-mode=* "
     "--cudagraph-capture-sizes=... --cudagraph-capture-batch-sizes=... --max-cudagraph-capture-size=* "
     "--max-seq-len-to-capture=* --enable-chunked-prefill --chunked-prefill=* --eager-prefill=* "
     "--waiting-served-ratio=* --max-waiting-tokens=* --long-prefill-token-threshold=* "
     "--long-prefill-token-threshold-adaptive --scheduler-reserve-full-isl --num-tokens-per-iter=* "
     "--max-prefill-iters=* --async-scheduling --async=* --num-scheduler-steps=* --stream-interval=* "
     "--enable-dbo --enable-microbatch --ubatch-size=* --dbo-decode-token-threshold=* "
     "--dbo-prefill-token-threshold=*"},
    {"speculation is on, draws its drafts from the prompt and earlier answers, and loads no draft model",
     "--speculative-config=* -sc=* --spec-method=* --spec-model=* --spec-tokens=* --speculative-tokens=* "
     "--speculation-max-batch-size=* --speculative-algorithm=* --speculative-draft-model=* "
     "--speculative-num-draft-tokens=*"},
    {"threads and processes are arranged by the server",
     "--api-server-count=* -asc=* --renderer-num-workers=* --validation-workers=* --numa-bind "
     "--numa-bind-nodes=... --numa-bind-cpus=... --disable-frontend-multiprocessing"},
    {"only a model's safetensors and its small files are read",
     "--ignore-patterns=... --safetensors-load-strategy=* --safetensors-prefetch-num-threads=* "
     "--safetensors-prefetch-block-size=* --model-loader-extra-config=* --use-tqdm-on-load "
     "--pt-load-map-location=* --max-parallel-loading-workers=* --allow-deprecated-quantization"},
    {"the model's own tokenizer is read, and requests may bring token ids",
     "--skip-tokenizer-init --tokens-only"},
    {"tool calls are always parsed, in each of the forms in docs/agents.md",
     "--enable-auto-tool-choice --tool-call-parser=*"},
    {"only text is served, and a request with images or audio is refused",
     "--language-model-only --limit-mm-per-prompt=* --allowed-local-media-path=* --allowed-media-domains=... "
     "--media-io-kwargs=* --mm-processor-kwargs=* --mm-processor-cache-gb=* --mm-processor-cache-type=* "
     "--mm-processor-device=* --mm-hasher-algorithm=* --mm-shm-cache-max-object-size-mb=* "
     "--mm-encoder-tp-mode=* --mm-encoder-attn-backend=* --mm-encoder-attn-dtype=* "
     "--mm-encoder-fp8-scale-path=* --mm-encoder-fp8-scale-save-path=* --mm-encoder-fp8-scale-save-margin=* "
     "--mm-tensor-ipc=* --mm-ipc-gpu-memory-gb=* --mm-device-do-normalize --interleave-mm-strings "
     "--skip-mm-profiling --video-pruning-rate=* --video-pruning-method=* --disable-chunked-mm-input "
     "--enable-shm-tensor-arena --enable-tower-connector-lora --default-mm-loras=* --trust-request-mm-kwargs "
     "--vision-max-batch-size=*"},
    {"it tunes a feature that is refused by name when it is asked for",
     "--max-best-of=* --watermark-gamma=* --watermark-delta=* --ngrok-authtoken=* --ngrok-edge=* "
     "--ssl-ca-certs=* --sleep-mode-offload-cudagraph --sleep-preserve-parameter-names=... "
     "--enable-nccl-comm-suspend --offload-backend=* --cpu-offload-params=... --offload-params=... "
     "--offload-num-in-group=* --offload-prefetch-step=* --collect-detailed-traces=... --fingerprint-value=* "
     "--cohere-is-reasoning-model --cohere-format=* --enable-flash-late-interaction --dllm-block-length=* "
     "--dllm-unmasking-strategy=* --dllm-denoising-steps=* --dllm-confidence-threshold=*"},
    {"that is always on",
     "--enable-prompt-tokens-details --enable-request-id-headers --enable-abort-handling --enable-scale-out "
     "--return-sampling-mask --sse-keep-alive-interval=*"},
    {"the limits on a request are those of docs/limits.md",
     "--max-stop-sequences=* --h11-max-incomplete-event-size=* --h11-max-header-count=*"},
    {"the pages of --allowed-origins may use any method and header",
     "--allowed-methods=... --allowed-headers=... --allow-methods=... --allow-headers=... "
     "--cors-allow-method=... --cors-allow-header=... --cors-expose-header=..."},
    {"/openapi.json describes the routes, and fetches nothing",
     "--disable-fastapi-docs --enable-offline-docs"},
    {"the log has a line for each request, and no prompts; see --log-level",
     "--enable-log-requests --disable-log-requests --disable-log-stats --max-log-len=* --enable-log-deltas "
     "--disable-uvicorn-access-log --disable-access-log-for-endpoints=* --aggregate-engine-logging "
     "--log-error-stack --enable-logging-iteration-details --jit-monitor-mode=* --jit-monitor-verbose "
     "--log-verbose=*"},
    {"/metrics is always on, at the same port, with the series of docs/monitoring.md",
     "--disable-metrics --show-hidden-metrics-for-version=* --kv-cache-metrics --kv-cache-metrics-sample=* "
     "--cudagraph-metrics --enable-mfu-metrics --allow-metrics=* --metrics-port=*"},
    {"`cluster doctor` checks the machine", "--env -e --fail-on-environ-validation"},
};

// The reason follows "not supported: ", and says what to do instead.
constexpr ForeignFlags kRefused[] = {
    {"a request that names no adapter gets the base model; use --preloaded-adapter-ids", "--adapter-id=*"},
    {"give a folder or a hub id, or for an adapter a whole s3://BUCKET/PREFIX",
     "--source=hub|local --adapter-source=hub|local|s3 --default-adapter-source=hub|local|s3 "
     "--preloaded-adapter-source=hub|local|s3 --predibase-api-token=*"},
    {"adapters are computed in bfloat16; leave it out", "--lora-dtype=auto|bfloat16|float16"},
    {"copy the model's folder, and change its files there",
     "--hf-overrides={} --tokenizer-mode=auto|hf|slow --hf-config-path=* --config-format=auto|hf "
     "--tokenizer-config-path=* --rope-scaling=* --rope-theta=* --rope-scaling-factor=0 "
     "--model-class-overrides={}"},
    {"put them in the model's generation_config.json, and give --generation-config auto",
     "--override-generation-config={}"},
    {"windows are as the model has them; --max-model-len can keep requests within one",
     "--disable-sliding-window"},
    {"one server generates, classifies with adapters, and embeds by the last token; leave it out",
     "--runner=auto|generate|pooling --convert=auto|none|embed --task=auto|generate|embed --pooler-config={} "
     "--embedding-dim=*"},
    {"use a quantised checkpoint, --quantization or --kv-cache-dtype, which hold for all layers",
     "--quantization-config={} --kv-cache-dtype-skip-layers=... --calculate-kv-scales"},
    {"all weights lie on the devices; use --quantization or --tensor-parallel-size to make them fit",
     "--cpu-offload-gb=0 --offload-group-size=0"},
    {"use --tensor-parallel-size",
     "--pipeline-parallel-size=1 -pp=1 --prefill-context-parallel-size=1 -pcp=1"},
    {"list several machines in nodes.yaml, and run `cluster up`; see docs/configuration.md",
     "--nnodes=1 -n=1 --node-rank=0 -r=0 --headless --data-parallel-rank=* -dpn=* "
     "--data-parallel-start-rank=0 -dpr=0 --data-parallel-hybrid-lb -dph --data-parallel-external-lb -dpe "
     "--data-parallel-multi-port-external-lb -dpm --proxy-url=*"},
    {"each worker prefills and decodes, and the scheduler finds the one that has a prefix; leave it out",
     "--role=hybrid --kv-transfer-config=* --kv-events-config=* --ec-transfer-config=* --ec-manager-config=* "
     "--mm-encoder-only"},
    {"the base stays as it was loaded; push adapters to /v1/load_lora_adapter, and hold requests with /pause",
     "--enable-sleep-mode --weight-transfer-config=*"},
    {"the server runs no Python; leave it out, or do that work in a proxy",
     "--middleware=* --logits-processors=... --io-processor-plugin=* --reasoning-parser-plugin=* "
     "--tool-parser-plugin=* --tool-server=* --worker-cls=auto --worker-extension-cls=* --scheduler-cls=* "
     "--additional-config={}"},
    {"only models that write one token after another from text or token ids are served; leave it out",
     "--enable-prompt-embeds --enable-mm-embeds --diffusion-config=* -dc=* --engram-config=* "
     "--watermark-config=*"},
    {"a reply has tokens and log-probabilities, and prompt_logprobs scores given tokens; leave it out",
     "--enable-return-routed-experts --aux-output-config={} --enable-trace-replay"},
    {"use --chat-template, with a template that takes a message's content as a string",
     "--trust-request-chat-template --chat-template-content-format=auto|string --response-role=assistant"},
    {"thinking is recognised by its form; use --reasoning-parser, and --default-chat-template-kwargs to turn "
     "it off",
     "--reasoning-config={} --anthropic-disabled-thinking-effort=auto"},
    {"have each request send return_tokens_as_token_ids", "--return-tokens-as-token-ids"},
    {"have each stream send stream_options.include_usage", "--enable-force-include-usage"},
    {"have each request leave its tools out, or mark them strict",
     "--exclude-tools-when-tool-choice-none --tool-strict-level=auto"},
    {"system_fingerprint is the hash of the adapter's content; leave it out", "--fingerprint-mode=full|hash"},
    {"use /tokenize, or read the model's files", "--enable-tokenizer-info-endpoint"},
    {"use /metrics and the log's line for each request, which --log-format and --log-level shape",
     "--otlp-traces-endpoint=* --otlp-endpoint=* --enable-per-request-metrics --enable-server-load-tracking "
     "--per-request-spec-decode-metrics=none --custom-histogram-buckets={} --logging-config={} "
     "--log-config-file=* --enable-log-outputs"},
    {"run the server under a profiler such as nsys",
     "--profiler-config={} --ray-workers-use-nsight --enable-layerwise-nvtx-tracing"},
    {"use --host and --port, and a proxy for the rest", "--uds=* --ngrok --ssl-cert-reqs=0 --ssl-ciphers=*"},
    {"use nodes.yaml: `cluster run` follows a renewed certificate, and `cluster up` has it read again",
     "--enable-ssl-refresh"},
    {"cookies play no part; have the page send its key in the Authorization header",
     "--allow-credentials --cors-allow-credentials=false"},
    {"the gRPC protocol here is Triton's, at --grpc-port; other clients use HTTP", "--grpc"},
    {"stop the server with SIGTERM or `cluster down`", "--allow-terminate-by-client"},
    {"fetch the model with `hf download`, whose cache Troupe shares", "--download-only"},
    {"one repository serves one model, and adapters change through /v1/adapters",
     "--model-control-mode=none --load-model=*"},
};

// In any letter case, and 0.0 is 0.
bool mean_the_same(const std::string& a, const std::string& b) {
  return ascii_lower(a) == ascii_lower(b) ||
         (Json::accept(a) && Json::parse(a) == Json::parse(b, nullptr, false));
}

ServeFlag read_word(const std::string& word, Fate fate, std::string_view reason) {
  const size_t equals = word.find('=');
  const std::string values = equals == std::string::npos ? "" : word.substr(equals + 1);
  ServeFlag flag{.names = {word.substr(0, equals)},
                 .takes = values.empty()    ? ServeFlag::Takes::nothing
                          : values == "..." ? ServeFlag::Takes::values
                                            : ServeFlag::Takes::value,
                 .help = std::string(reason),
                 .fate = fate};
  if (values != "*" && values != "...") flag.harmless = split_list(values, "|");

  flag.apply = [flag](ServeSetup& setup, const GivenFlag& given) {
    if (flag.fate == Fate::unneeded) {
      if (!given.continues) setup.notes.push_back(fmt::format("{} is not needed: {}", given.name, flag.help));
      return;
    }
    if (flag.takes == ServeFlag::Takes::nothing && !parse_switch(given.value)) return;
    if (std::ranges::any_of(flag.harmless, std::bind_front(mean_the_same, given.value))) return;
    const std::string exception = fmt::format(", except as {}", fmt::join(flag.harmless, " or "));
    refuse("not supported{}: {}", flag.harmless.empty() ? "" : exception, flag.help);
  };
  return flag;
}

}  // namespace

std::vector<ServeFlag> flags_that_set_nothing() {
  std::vector<ServeFlag> flags;
  const auto add = [&](const auto& rows, Fate fate) {
    for (const ForeignFlags& row : rows) {
      for (const std::string& word : split_list(row.flags))
        flags.push_back(read_word(word, fate, row.reason));
    }
  };
  add(kUnneeded, Fate::unneeded);
  add(kRefused, Fate::refused);
  return flags;
}

}  // namespace troupe
