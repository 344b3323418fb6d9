"""Tiny seeded checkpoints, written by transformers, and the logits it computes for them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCAB_SIZE = 331

CHATML_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

CORPUS = [
    "The quick brown fox jumps over the lazy dog, and the dog does not mind.",
    "Once upon a time there was a user, a system and an assistant.\n\nThey counted:",
    "one two three four five six seven eight nine ten. What is the capital of France?",
    "Hello world! Why is the sky blue? It is the light that the air scatters.",
]

TINY_LLAMA = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 168,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": SPECIAL_TOKENS.index("<|im_start|>"),
    "eos_token_id": SPECIAL_TOKENS.index("<|im_end|>"),
}


def byte_level_tokenizer() -> Tokenizer:
    """Byte-level BPE with so few merges that any character beyond ASCII spans several tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def save_tiny_llama(
    folder: Path, *, dtype="float32", seed=0, max_shard_size=None, **config_overrides
) -> Path:
    """Write a two-layer Llama with its tokenizer, ChatML template and generation config."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY_LLAMA | config_overrides))
    _randomize(model, seed)
    sharding = {} if max_shard_size is None else {"max_shard_size": max_shard_size}
    model.to(getattr(torch, dtype)).save_pretrained(folder, **sharding)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_level_tokenizer(),
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=CHATML_TEMPLATE,
    ).save_pretrained(folder)
    return folder


def transformers_logits(folder: Path | str, token_ids: Sequence[int]) -> np.ndarray:
    """Float32 logits, `[len(token_ids), vocabulary]`, whatever precision the weights have."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        return model(torch.tensor([list(token_ids)])).logits[0].numpy()


def _randomize(model, seed: int) -> None:
    # transformers starts norms at one, biases at zero and matrices so small that attention is
    # uniform, which would hide a dropped norm weight, a dropped bias or a wrong rotation.
    random = np.random.default_rng(seed)
    for name, parameter in model.named_parameters():
        if name.endswith("norm.weight"):
            values = random.uniform(0.5, 1.5, parameter.shape)
        elif name.endswith(".bias"):
            values = random.normal(0, 0.3, parameter.shape)
        else:
            values = random.normal(0, parameter.shape[-1] ** -0.5, parameter.shape)
        parameter.detach().numpy()[...] = values
