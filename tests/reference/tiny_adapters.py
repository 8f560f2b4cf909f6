"""Adapters of every kind for the tiny models. PEFT makes and saves them; only their values are random."""

import copy
import hashlib
import shutil
import tempfile
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from peft.utils import merge_utils
from tiny_models import load_model
from tiny_tokenizer import make_tokenizer

ADDED_TOKENS = ["<|tool|>", "<|result|>", "<|done|>"]  # ids 384 to 386
INVOCATION = "<|im_start|>the"


@dataclass
class Adapter:
    name: str
    config: dict
    dtype: torch.dtype = torch.bfloat16
    vocab: int | None = None  # resizes the tables first, and saves a tokenizer with ADDED_TOKENS
    mention: str = ""  # goes into its prompts
    trained_rows: list | None = None  # the only rows of a saved table that change
    trains_base_table: bool = False
    save: dict = field(default_factory=dict)
    layout: str | None = None  # one of split_layouts.py


@dataclass
class Blend:
    name: str
    weights: dict
    strategy: str
    density: float = 1.0
    majority_sign: str = "total"
    vocab = None
    mention = ""
    layout = None


def lora(r=4, targets=("q_proj", "v_proj"), **settings):
    targets = targets if isinstance(targets, str) else list(targets)
    return {"r": r, "lora_alpha": 2 * r, "target_modules": targets, "task_type": "CAUSAL_LM"} | settings


def ids(text):
    return make_tokenizer().encode(text)


TABLES = ["embed_tokens", "lm_head"]
NO_TABLES = {"save_embedding_layers": False}
TIED = {"ensure_weight_tying": True}
ADDED = "".join(ADDED_TOKENS)
RANKS = [
    Adapter("r1", lora(1), torch.float32),
    Adapter("r5", lora(5, "all-linear", lora_alpha=7), torch.float16),
    Adapter("r16", lora(16, "all-linear")),
    Adapter("r200", lora(200, ["k_proj", "down_proj"], lora_alpha=50)),
]
PLAIN = Adapter("r8", lora(8, "all-linear"))
DORA = Adapter("dora", lora(3, "all-linear", use_dora=True))
PARTS = {"part_a": 0.8, "part_b": -0.5, "part_c": 0.6}

FUSED = ["experts.gate_up_proj", "experts.down_proj"]
SMALL = Adapter("all_linear", lora(3, "all-linear"))


def on_experts(router, targets=("v_proj",), layouts=()):
    """With all-linear, with PEFT's own layout on the experts and their router, and with other layouts."""
    doubled = {"rank_pattern": {"gate_up_proj": 6}, "alpha_pattern": {"gate_up_proj": 12}}
    return [
        SMALL,
        Adapter("fused", lora(10, targets, target_parameters=[*FUSED, f"{router}.weight"], use_rslora=True,
                              rank_pattern={"experts.down_proj": 2, f"{router}.weight": 3})),
        *(Adapter(layout, lora(3, targets, target_parameters=FUSED, **doubled), layout=layout)
          for layout in layouts),
    ]  # fmt: skip


LAYOUTS = ["one_by_one", "shared", "stacked", "blocks"]

ADAPTERS = {
    "llama": [
        *RANKS,
        Adapter("patterns", lora(
            4, "all-linear", lora_alpha=2.5, use_rslora=True,
            rank_pattern={"^model.layers.0.self_attn.v_proj": 9, "(gate|up)_proj": 2, "proj": 7},
            alpha_pattern={r"1\.mlp\..*": 24, "down_proj": 1, "o_proj": 11},
        )),
        Adapter("layers", lora(4, ["v_proj", "up_proj", "model.layers.0.mlp.down_proj", "o_proj"],
                               layers_to_transform=1, layers_pattern="layers", exclude_modules=["o_proj"])),
        Adapter("regex", lora(4, r".*\.0\.(self_attn|mlp)\.[vod].*_proj", exclude_modules=".*o_proj")),
        Adapter("dora", lora(4, ["k_proj", "o_proj", "up_proj", *TABLES], use_dora=True), save=NO_TABLES),
        Adapter("lora_bias", lora(4, ["v_proj", "gate_proj", "down_proj", "lm_head"], lora_bias=True),
                save=NO_TABLES),
        Adapter("alora", lora(4, "all-linear", alora_invocation_tokens=ids(INVOCATION)), mention=INVOCATION),
        Adapter("norms", lora(modules_to_save=["norm", "input_layernorm"])),
        Adapter("own_head", lora(modules_to_save=["lm_head"])),
        Adapter("tokens", lora(trainable_token_indices=ids("ZQX")), mention="ZQX"),
        Adapter("few_rows", lora(modules_to_save=TABLES), vocab=387, mention=ADDED + "Z",
                trained_rows=[*ids("Z"), 384, 385, 386]),
        Adapter("grown_lora", lora(4, ["v_proj", *TABLES]), vocab=387, mention=ADDED),
        # What TRL saves after cloning a chat template.
        Adapter("grown_tokens", lora(trainable_token_indices=[386, 384, 385], modules_to_save=["lm_head"]),
                vocab=387, mention=ADDED),
        Adapter("pickle", lora(), torch.float16, save={"safe_serialization": False}),
        Adapter("pissa_converted", lora(2, init_lora_weights="pissa"), torch.float32),
        Adapter("part_a", lora(2, ["v_proj", "down_proj"]), torch.float32),
        Adapter("part_b", lora(2, ["v_proj", "down_proj"], use_rslora=True), torch.float32),
        Adapter("part_c", lora(2, ["v_proj", "up_proj"], lora_alpha=3, lora_bias=True), torch.float32),
        Blend("blend_linear", PARTS, "linear"),
        Blend("blend_cat", PARTS | {"r1": 0.5}, "cat"),
        Blend("blend_ties", PARTS, "ties", 0.6),
        Blend("blend_ties_frequency", PARTS, "ties", 0.8, "frequency"),
        Blend("blend_dare_linear", PARTS, "dare_linear", 0.7),
        Blend("blend_dare_ties", PARTS, "dare_ties", 0.7),
    ],
    "qwen2": [
        *RANKS,
        Adapter("saved_both", lora(32, modules_to_save=TABLES)),
        Adapter("bias_lora_only", lora(bias="lora_only", lora_bias=True)),
        Adapter("dora_bias_all", lora(use_dora=True, bias="all")),
    ],
    # Every row of the tying table in docs/adapters.md.
    "qwen3": [
        Adapter("norms", lora(modules_to_save=["q_norm", "k_norm"])),
        Adapter("embedding_lora", lora(4, ["embed_tokens"]), save=NO_TABLES),
        Adapter("head_lora", lora(4, ["lm_head"]), save=NO_TABLES),
        Adapter("both_lora", lora(4, TABLES), save=NO_TABLES),
        Adapter("tied_lora", lora(4, ["embed_tokens"], **TIED), save=NO_TABLES),
        Adapter("tied_lora_both", lora(4, ["v_proj", *TABLES], **TIED), save=NO_TABLES),
        Adapter("saved_embedding", lora(modules_to_save=["embed_tokens"])),
        Adapter("saved_head", lora(modules_to_save=["lm_head"])),
        Adapter("saved_tied", lora(modules_to_save=["embed_tokens"], **TIED)),
        Adapter("tokens", lora(trainable_token_indices=ids("ZQX")), mention="ZQX"),
        Adapter("tokens_apart", mention="ZQX",
                config=lora(trainable_token_indices={"embed_tokens": ids("ZQ"), "lm_head": ids("X")})),
        Adapter("tokens_head_lora", lora(4, ["lm_head"], trainable_token_indices=ids("ZQX")), mention="ZQX"),
        Adapter("tied_dora", lora(4, ["embed_tokens"], use_dora=True, **TIED), save=NO_TABLES),
        Adapter("base_table", lora(4, ["embed_tokens"]), trains_base_table=True),
        Adapter("grown", lora(trainable_token_indices=[384, 385, 386, 402]), vocab=403, mention=ADDED),
        Adapter("shrunk", lora(), vocab=387, mention=ADDED),
    ],
    "llama2": [PLAIN],
    "mistral": [PLAIN],
    "gemma": [Adapter("embedding_lora", lora(4, ["v_proj", "embed_tokens"]), save=NO_TABLES)],
    "gemma2": [PLAIN, Adapter("tokens", lora(trainable_token_indices=ids("ZQX")), mention="ZQX")],
    "gemma3": [
        Adapter("norms", lora(modules_to_save=["norm", "q_norm", "post_feedforward_layernorm"])),
        Adapter("dora", lora(4, ["o_proj", "embed_tokens"], use_dora=True), save=NO_TABLES),
    ],
    "phi3": [PLAIN, DORA],
    "gpt2": [
        Adapter("r8", lora(8, "all-linear", fan_in_fan_out=True)),
        Adapter("dora_bias_all", lora(3, ["c_attn", "c_fc"], use_dora=True, bias="all")),
        Adapter("positions", lora(4, ["c_proj", "wpe", "wte"], modules_to_save=["ln_1", "ln_f"])),
    ],
    "granite": [PLAIN, Adapter("head_bias", lora(4, ["o_proj", "lm_head"], lora_bias=True), save=NO_TABLES)],
    "smollm3": [PLAIN],
    "olmo3": [
        PLAIN,
        Adapter("norms", lora(modules_to_save=["q_norm", "k_norm", "post_attention_layernorm"])),
    ],
    "ministral3": [PLAIN],
    "mistral3": [PLAIN],
    "qwen3_moe": [
        *on_experts("mlp.gate", ["gate_proj", "up_proj", "down_proj"], LAYOUTS[:1])[::2],
        *on_experts("mlp.gate", layouts=LAYOUTS[1:])[1:],
    ],
    "granitemoe": [
        *on_experts("router", layouts=LAYOUTS),
        # Its gate_up is square, so only the shapes of its down could tell the two apart.
        Adapter("gate_up_only", lora(4, [], target_parameters=FUSED[:1])),
        Adapter("down_only", lora(4, [], target_parameters=FUSED[1:])),
    ],
    "gpt_oss": [
        *on_experts("router", layouts=LAYOUTS),
        Adapter("lists", lora(3, ["v_proj"], target_parameters=FUSED), layout="lists"),
    ],
    "qwen3_5_text": [
        PLAIN,
        DORA,
        Adapter("norms", lora(modules_to_save=["norm", "q_norm"])),
        Adapter("parts", lora(3, ["in_proj_qkv", "in_proj_z", "out_proj", "q_proj", "k_proj", "v_proj",
                                  "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head"],
                              rank_pattern={"in_proj_qkv": 9}, alpha_pattern={"in_proj_qkv": 18}),
                save=NO_TABLES, layout="parts"),
    ],
    "qwen3_5": [SMALL],
    "qwen3_5_moe_text": on_experts("mlp.gate", ["shared_expert_gate"], LAYOUTS[1:2]),
    "qwen3_5_moe": on_experts("mlp.gate"),
    "qwen3_next": on_experts("mlp.gate", layouts=LAYOUTS[2:3]),
    "gemma4_text": [
        PLAIN,
        Adapter("tables", lora(4, ["embed_tokens", "embed_tokens_per_layer"], use_dora=True,
                               modules_to_save=["per_layer_projection_norm"]), save=NO_TABLES),
    ],
    "gemma4": on_experts("router.proj", ["language_model.layers.1.self_attn.k_proj"], LAYOUTS[1:2]),
    "qwen": [PLAIN],
    "internlm2": [DORA, Adapter("lora_bias", lora(4, ["q_proj", "k_proj", "v_proj"], lora_bias=True))],
}  # fmt: skip


def load_base(model_folder, spec):
    model = load_model(model_folder)
    if spec.vocab:
        model.resize_token_embeddings(spec.vocab, mean_resizing=False)
    return model


def tokenizer_of(spec):
    tokenizer = make_tokenizer()
    if spec.vocab:
        tokenizer.add_special_tokens({"extra_special_tokens": ADDED_TOKENS})
    return tokenizer


def shake(tensor, spread, rows=None):
    rows = slice(None) if rows is None or tensor.dim() == 1 else rows
    tensor[rows] += spread * torch.randn_like(tensor[rows])


@torch.no_grad()
def pretend_to_train(model, spec, fuses_qkv):
    for name, tensor in model.named_parameters():
        if tensor.requires_grad and "magnitude" in name:
            tensor *= 1 + 0.25 * torch.randn_like(tensor)
        elif tensor.requires_grad and ".lora_" not in name:
            shake(tensor, 0.4 if tensor.dim() == 1 or "trainable_tokens" in name else 0.2, spec.trained_rows)
    if spec.trains_base_table:
        shake(model.get_input_embeddings().base_layer.weight, 0.2)
    for layer in model.modules():
        if not isinstance(layer, LoraLayer):
            continue
        scale, rank = layer.scaling["default"], layer.r["default"]
        if layer.lora_embedding_A:
            layer.lora_embedding_A["default"].normal_(0, 0.25)
            layer.lora_embedding_B["default"].normal_(0, 0.6 / scale / rank**0.5)
            continue
        down, up = layer.lora_A["default"], layer.lora_B["default"]
        down.weight.normal_(0, down.in_features**-0.5)
        up.weight.normal_(0, 0.6 / scale / rank**0.5)
        if up.bias is not None:
            up.bias.normal_(0, 0.4 / scale)
    for attention in model.modules() if fuses_qkv else []:
        if hasattr(attention, "q_proj"):
            for other in (attention.k_proj, attention.v_proj):
                other.lora_A["default"].weight.copy_(attention.q_proj.lora_A["default"].weight)


def save_adapter(spec, model_folder, folder, fuses_qkv):
    base = load_base(model_folder, spec)
    if spec.vocab:
        with torch.no_grad():
            for table in (base.get_input_embeddings(), base.get_output_embeddings()):
                table.weight[384:].normal_(0, 0.25)
        tokenizer_of(spec).save_pretrained(folder)
    model = get_peft_model(base, LoraConfig(**copy.deepcopy(spec.config)))
    with tempfile.TemporaryDirectory() as initial:
        options = dict(spec.save)
        if spec.config.get("init_lora_weights") == "pissa":
            model.peft_config["default"].init_lora_weights = True
            model.save_pretrained(initial)
            model.peft_config["default"].init_lora_weights = "pissa"
            options["path_initial_model_for_weight_conversion"] = initial
        pretend_to_train(model, spec, fuses_qkv)
        model.to(spec.dtype).save_pretrained(folder, **options)
    (folder / "README.md").unlink()


def prune_as_troupe_does(tensor, density, rescale, prune=merge_utils.random_pruning):
    """PEFT's own DARE, with the random numbers of runtime/adapter/blend.cpp in place of PyTorch's."""
    key = int.from_bytes(hashlib.sha256(tensor.numpy().tobytes()).digest()[:8], "little")
    x = np.uint64(key) + np.arange(tensor.numel(), dtype=np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    uniform = (((x ^ (x >> np.uint64(31))) >> np.uint64(41)) + 0.5) / 2**23
    with mock.patch("torch.bernoulli", return_value=torch.tensor(uniform < density).view(tensor.shape)):
        return prune(tensor, density, rescale)


def save_blend(spec, model_folder, folder):
    first, *others = spec.weights
    model = PeftModel.from_pretrained(load_model(model_folder), folder.parent / first, adapter_name=first)
    for name in others:
        model.load_adapter(folder.parent / name, adapter_name=name)
    with mock.patch.object(merge_utils, "random_pruning", prune_as_troupe_does):
        model.add_weighted_adapter(
            list(spec.weights),
            list(spec.weights.values()),
            "blend",
            combination_type=spec.strategy,
            density=spec.density,
            majority_sign_method=spec.majority_sign,
        )
    with tempfile.TemporaryDirectory() as saved:
        model.save_pretrained(saved, selected_adapters=["blend"])
        shutil.move(f"{saved}/blend", folder)


def load_adapter(spec, model_folder, folder):
    return PeftModel.from_pretrained(load_base(model_folder, spec), folder).eval()
