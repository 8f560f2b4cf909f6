"""Trains a small tokenizer with each family's pipeline, and records what the reference libraries make of it.

Writes tests/data/text/tokenizers/. Needs transformers, tokenizers, sentencepiece and tiktoken.
"""

import base64
import io
import json
import shutil
import tempfile
import unicodedata
from pathlib import Path

import sentencepiece
import tiktoken
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre
from transformers import LlamaTokenizer, PreTrainedTokenizerFast

OUT = Path(__file__).parents[1] / "data" / "text" / "tokenizers"

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = CONTRACTIONS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
QWEN = LLAMA3.replace("{1,3}", "")
LEAD, UPPER, LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
NEMO = rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"

CORPUS = [
    "The quick brown fox jumps over the lazy dog. It's what they'd do, isn't it? WE'LL SEE.",
    "def total(items):\n    return sum(item.price for item in items)  # 12345 + 67890\n\n\n\tpass\r\n",
    "camelCaseName HTTPServer snake_case path/to//file... !!! ??? 2024-01-15  1  22   333",
    "Café déjà vu, naïve Straße. Привет, мир! 你好，世界。 こんにちは 🙂🙂 the the then there",
]
TEXTS = [
    *CORPUS,
    "",
    " ",
    "  two leading, two trailing  ",
    "\n\n1. one\n \n  2",
    "aaaaaaaaaaaaaaaaa thethethe",
    "Cafe\u0301 \u212b \u1112\u1161\u11ab a\u0323\u0307 a\u0307\u0323 \ufb01",
    "nbsp\u00a0\u00a0x \u3000\u2003y \u180e\u180e z\u0085\u0085w\u2028\u200b\x1c\x00end",
    "٣٤٥ ½ Ⅷ ² 👩‍👩‍👧 🏳️‍🌈 \U0010fffd ▁mark▁▁ \ufffd",
    "<s>hello</s> hello <s> hello<s><s>",
    "<|end|>  \n after   <left>x <both> y <|end|><|end|>",
    "a word, swordfish word_s (word) <|end|>word",
    "<tool>call</tool> <tool_long> <too <plain> a<plain>b <0x41> <unk>",
]


def added_tokens():
    return [
        AddedToken("<|end|>", special=True, rstrip=True),
        AddedToken("<left>", special=True, lstrip=True),
        AddedToken("<both>", lstrip=True, rstrip=True, normalized=False),
        AddedToken("word", single_word=True, normalized=False),
        AddedToken("<tool>", normalized=False),
        AddedToken("<tool_long>", normalized=False),
        AddedToken("<plain>", normalized=True),
    ]


def train(normalizer, pre_tokenizer, alphabet=(), byte_tokens=False, **options):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + 200,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=list(alphabet),
        max_token_length=8,
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    vocabulary = model["vocab"]
    # No merge leads to the first, so only ignore_merges finds it.
    for name in ["Ġswordfish", *(f"<0x{byte:02X}>" for byte in range(256) if byte_tokens)]:
        vocabulary[name] = len(vocabulary)
    tokenizer.model = models.BPE(vocabulary, [tuple(merge) for merge in model["merges"]], **options)
    tokenizer.add_tokens(added_tokens())
    return tokenizer


def with_bos(tokenizer, form="<s> $A"):
    template = processors.TemplateProcessing(single=form, special_tokens=[("<s>", 1), ("</s>", 2)])
    earlier = tokenizer.post_processor
    tokenizer.post_processor = processors.Sequence([earlier, template]) if earlier else template
    return tokenizer


def byte_level(*steps, normalizer=None, use_regex=False, prefix=False, **options):
    last = pre.ByteLevel(add_prefix_space=prefix, use_regex=use_regex)
    tokenizer = train(normalizer, pre.Sequence([*steps, last]), pre.ByteLevel.alphabet(), **options)
    tokenizer.post_processor = processors.ByteLevel()
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def space_marked(normalizer, pre_tokenizer, strip, byte_tokens=True):
    options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    tokenizer = train(normalizer, pre_tokenizer, byte_tokens=byte_tokens, **options)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * strip)
    return tokenizer


def other_steps():
    normalizer = norm.Sequence(
        [norm.NFKC(), norm.Lowercase(), norm.Strip(), norm.Replace(Regex(" {2,}"), " ")]
    )
    steps = [pre.Split("e", "removed"), pre.Punctuation("contiguous"), pre.Digits(), pre.Metaspace()]
    tokenizer = space_marked(normalizer, pre.Sequence(steps), strip=False, byte_tokens=False)
    tokenizer.decoder = decoders.Metaspace()
    return with_bos(tokenizer, "<s> $A </s>")


def families():
    mark = norm.Replace(" ", "▁")
    return {
        "gpt2": byte_level(use_regex=True),
        "smollm2": byte_level(pre.Digits(individual_digits=True), use_regex=True),
        "llama3": with_bos(byte_level(pre.Split(Regex(LLAMA3), "isolated"), ignore_merges=True)),
        "qwen2": byte_level(pre.Split(Regex(QWEN), "isolated"), normalizer=norm.NFC()),
        "mistral_nemo": with_bos(byte_level(pre.Split(Regex(NEMO), "isolated"), ignore_merges=True)),
        # Also Phi-3, InternLM2 and older copies of Mistral 7B.
        "llama2": with_bos(space_marked(norm.Sequence([norm.Prepend("▁"), mark]), None, strip=True)),
        "mistral": with_bos(
            space_marked(None, pre.Metaspace(prepend_scheme="first", split=False), strip=True)
        ),
        "gemma": with_bos(space_marked(mark, pre.Split(" ", "merged_with_previous"), strip=False)),
        "yi": space_marked(mark, None, strip=False),
        "prefix_space": byte_level(use_regex=True, prefix=True),
        "other_steps": other_steps(),
    }


def save(name, files, cases):
    (OUT / name).mkdir(parents=True)
    for file, content in (files | {"expected.json": cases}).items():
        if not isinstance(content, bytes):
            content = json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode() + b"\n"
        (OUT / name / file).write_bytes(content)


def save_tokenizer_json(name, tokenizer):
    content = json.loads(tokenizer.to_str())
    if name in {"gpt2", "llama2"}:  # as older versions wrote them
        content["model"]["merges"] = [" ".join(merge) for merge in content["model"]["merges"]]
    config = {"bos_token": "<s>", "eos_token": "</s>"}
    reference = PreTrainedTokenizerFast(tokenizer_object=tokenizer, **config)
    cases = []
    for text in TEXTS:
        tokens = reference.encode(text)
        cases.append(
            {
                "text": text,
                "tokens": tokens,
                "plain_tokens": reference.encode(text, add_special_tokens=False),
                "decoded": reference.decode(tokens),
                "decoded_without_special": reference.decode(tokens, skip_special_tokens=True),
            }
        )
    save(name, {"tokenizer.json": content, "tokenizer_config.json": config}, cases)


def train_sentencepiece(dummy_prefix, lossless=True):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=450 if lossless else 200,
        byte_fallback=lossless,
        add_dummy_prefix=dummy_prefix,
        normalization_rule_name="identity",
        remove_extra_whitespaces=not lossless,
        user_defined_symbols=["[UNUSED_TOKEN_0]"],
        minloglevel=2,
    )
    return model.getvalue()


def save_sentencepiece(name, add_bos, dummy_prefix):
    """Yi's and InternLM2's own code cuts out the added tokens and gives each part to SentencePiece."""
    model = train_sentencepiece(dummy_prefix)
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    # One added token renames an entry, as InternLM2's do, and one is new.
    added = {3: "<|im_end|>", 450: "<|im_start|>"}
    config = {
        "add_bos_token": add_bos,
        "bos_token": "<s>",
        "eos_token": "<|im_end|>",
        "added_tokens_decoder": {id: {"content": text, "special": True} for id, text in added.items()},
    }
    cases = []
    for text in TEXTS[:-4]:
        plain = processor.encode(text)
        cases.append(
            {
                "text": text,
                "tokens": [1] * add_bos + plain,
                "plain_tokens": plain,
                "decoded_without_special": processor.decode(plain),
            }
        )
    turn = [450, *processor.encode("user\nthe fox"), 3, *processor.encode("\n"), 2]
    cases.append({"text": "<|im_start|>user\nthe fox<|im_end|>\n</s>", "plain_tokens": turn})
    save(name, {"tokenizer.model": model, "tokenizer_config.json": config}, cases)


def save_collapsing():
    """SentencePiece's defaults: runs of spaces collapse, and runs of unknown characters become one token."""
    model = train_sentencepiece(True, lossless=False)
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    texts = [*TEXTS[:-4], "the[UNUSED_TOKEN_0]the [UNUSED_TOKEN_0] <0x41>"]
    cases = [{"text": text, "plain_tokens": processor.encode(text)} for text in texts]
    save("collapsing_model", {"tokenizer.model": model}, cases)


def save_without_legacy():
    """Here text after an added token gets no leading space. transformers itself is the reference."""
    files = {"tokenizer.model": train_sentencepiece(True), "tokenizer_config.json": {"legacy": False}}
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "tokenizer.model").write_bytes(files["tokenizer.model"])
        reference = LlamaTokenizer.from_pretrained(folder, legacy=False)
    texts = [*TEXTS[:-4], "the fox</s>the fox<s> the"]
    cases = [
        {"text": text, "plain_tokens": reference.encode(text, add_special_tokens=False)} for text in texts
    ]
    save("mistral_model", files, cases)


def save_tiktoken():
    """As the tokenization_qwen.py of Qwen 1 sets tiktoken up."""
    trained = byte_level(pre.Split(Regex(QWEN), "isolated"))
    printable = [byte for byte in range(256) if 0x20 < byte < 0x7F or (byte > 0xA0 and byte != 0xAD)]
    others = [byte for byte in range(256) if byte not in printable]
    byte_of = {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}
    vocabulary = trained.get_vocab(with_added_tokens=False)
    names = sorted(vocabulary, key=vocabulary.get)[3:]
    ranks = {bytes(byte_of[letter] for letter in name): rank for rank, name in enumerate(names)}
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{i}|>" for i in range(205))]
    special_ids = {name: len(ranks) + i for i, name in enumerate(special)}
    encoding = tiktoken.Encoding("qwen", pat_str=QWEN, mergeable_ranks=ranks, special_tokens=special_ids)
    cases = []
    for text in [*TEXTS, "<|im_start|>user\nhi<|im_end|>\n<|extra_204|><|endoftext|>"]:
        tokens = encoding.encode(unicodedata.normalize("NFC", text), allowed_special="all")
        cases.append({"text": text, "tokens": tokens, "decoded": encoding.decode(tokens)})
    lines = b"".join(base64.b64encode(token) + b" %d\n" % rank for token, rank in ranks.items())
    save("qwen1", {"qwen.tiktoken": lines}, cases)


def main():
    shutil.rmtree(OUT, ignore_errors=True)
    for name, tokenizer in families().items():
        save_tokenizer_json(name, tokenizer)
    save_sentencepiece("yi_model", add_bos=False, dummy_prefix=False)
    save_sentencepiece("internlm2_model", add_bos=True, dummy_prefix=False)
    save_sentencepiece("llama2_model", add_bos=True, dummy_prefix=True)
    save_collapsing()
    save_without_legacy()
    save_tiktoken()


if __name__ == "__main__":
    main()
