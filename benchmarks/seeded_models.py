"""Models with seeded random weights, made on the GPU, so that nothing is downloaded."""

from pathlib import Path
from typing import Any

import tokenizers
import torch
from engines import Engine, Oploom

from oploom.api import Model
from oploom.devices.cuda.device import CudaDevice
from oploom.devices.cuda.memory import explained
from oploom.engine.generation import Engine as Generation
from oploom.engine.options import OptionDefaults
from oploom.engine.runner import Runner
from oploom.formats import Checkpoint
from oploom.tensor import BFLOAT16, Tensor, TensorType
from oploom.testing.shapes import weight_shapes
from oploom.text import Tokenizer
from oploom.text.files import TokenizerFiles

CONTEXT = 8192
CACHE_TOKENS = 32768


def seeded_checkpoint(config: dict[str, Any], device: CudaDevice) -> Checkpoint:
    weights, random = {}, torch.Generator(device.gpu.place).manual_seed(0)
    for name, shape in weight_shapes(config).items():
        weights[name] = weight = Tensor.empty(TensorType(shape, BFLOAT16), device)
        with explained(device.gpu):
            values = device.memory.view(weight.data_ptr, weight.type)
            values.normal_(1 if len(shape) == 1 else 0, 0.02, generator=random)
    return Checkpoint("seeded", Path(), config, {}, frozenset(), weights, fingerprint=str(config))


class SeededOploom(Oploom):
    """The whole engine, as `oploom.load` would put it together."""

    def __init__(self, checkpoint: Checkpoint, quant: str, device: CudaDevice) -> None:
        sizes = {"context": CONTEXT, "cache_tokens": CACHE_TOKENS}
        self.runner = Runner(checkpoint, quant=quant, device=device, **sizes)
        words = {f"Ġ{number}": number for number in range(self.runner.vocab_size)}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(words, []))
        backend.decoder = tokenizers.decoders.ByteLevel()
        tokenizer = Tokenizer(TokenizerFiles(backend, {}, {}))
        engine = Generation(self.runner, tokenizer, frozenset(), None)
        self._model = Model(checkpoint.name, engine, tokenizer, OptionDefaults({}))

    def close(self) -> None:
        self._model.close()


class CompiledTransformers(Engine):
    """`generate` with a static cache, which compiles the decode step and replays it as a graph."""

    def __init__(self, config: dict[str, Any], place: torch.device, most_tokens: int) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM

        with place:
            self._network = AutoModelForCausalLM.from_config(
                AutoConfig.for_model(**config, eos_token_id=None), dtype=torch.bfloat16
            ).eval()
        self._most_tokens = most_tokens

    def generate(self, prompts: list[list[int]], new_tokens: int) -> int:
        ids = torch.tensor(prompts, device=self._network.device)
        replies = self._network.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=new_tokens,
            cache_implementation="static",
            max_cache_len=self._most_tokens,
        ).tolist()
        return sum(map(len, replies)) - ids.numel()
