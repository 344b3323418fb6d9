"""Model families. Each says what to compute, as a graph, and knows no device."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from oploom.errors import CheckpointError, UnsupportedModelError
from oploom.host.plugins import load_plugins
from oploom.models.config import Config
from oploom.models.decoder import Activation, Decoder, DecoderBuilder, Scope
from oploom.models.llama import Llama
from oploom.models.rope import read_rotation

__all__ = [
    "Activation",
    "Config",
    "Decoder",
    "DecoderBuilder",
    "Family",
    "Llama",
    "Scope",
    "build_decoder",
    "family_for",
    "read_rotation",
    "register_model",
]


class Family(Protocol):
    """Made from a Config, which it checks."""

    def build(self, g: DecoderBuilder) -> Decoder: ...


_FAMILIES: dict[str, Callable[[Config], Family]] = {"llama": Llama}

# Old checkpoints store this table, which follows from the config.
_DERIVED = "rotary_emb.inv_freq"


def register_model(model_type: str, family: Callable[[Config], Family]) -> None:
    """Load checkpoints whose config.json has this `model_type` with `family(config).build`."""
    if not isinstance(model_type, str) or not callable(family):
        raise UnsupportedModelError("register_model takes a model_type and a family's class.")
    _FAMILIES[model_type] = family


def family_for(fields: Mapping[str, Any]) -> Family:
    """The model that a config.json describes. Raises unless all of it is implemented."""
    load_plugins()
    config = Config(fields, _source_of(fields))
    if "model_type" not in config.fields:
        raise CheckpointError("config.json lacks model_type, so the architecture is unknown.")
    config.only("model_type", *_FAMILIES)
    if "quantization_config" in config.fields:
        raise UnsupportedModelError(
            "The checkpoint is already quantized (config.json has quantization_config), which is "
            "not supported. Use its bfloat16, float16 or float32 original."
        )
    return _FAMILIES[config.fields["model_type"]](config)


def build_decoder(fields: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> Decoder:
    """The graph of a checkpoint, whose tensors must be just those that its config calls for."""
    source = _source_of(fields)
    decoder = family_for(fields).build(DecoderBuilder(shapes, source))
    for name, shape in shapes.items():
        if name not in decoder.weights and not name.endswith(_DERIVED):
            raise CheckpointError(f"The weights hold {name}, for which {source} has no use.")
        if shape != (wanted := decoder.weights.get(name, shape)):
            raise CheckpointError(
                f"{name} has shape {list(shape)}, but {source} calls for {list(wanted)}."
            )
    return decoder


def _source_of(fields: Mapping[str, Any]) -> str:
    """The file to blame in messages."""
    return str(fields.get("gguf_file") or "config.json")
