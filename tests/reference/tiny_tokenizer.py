"""The byte-level BPE tokenizer that all the tiny models share, and the words of their prompts."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

SIZE = 384
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CORPUS = (
    "The troupe came into the town at night and set the stage in the old market hall. "
    "Each of the players had one mask and many parts, and all of them shared the same boards. "
    "In the morning there was rain on the river, so the people stayed to hear another story. "
    "When the last light went out, they packed the cart and took the north road to the sea."
)
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def make_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=SIZE,
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    assert tokenizer.get_vocab_size() == SIZE
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=SPECIAL[0], chat_template=CHAT_TEMPLATE
    )


def is_readable(tokenizer, token):
    """Whether the token is ordinary printable text on its own."""
    text = tokenizer.decode([token]) if len(SPECIAL) <= token < SIZE else ""
    return bool(text) and text.isascii() and text.isprintable()
