"""oploom: a fast inference runtime for language models, written in Python.

Each name is imported when it is first used, so that importing the package costs nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

from oploom.errors import *  # noqa: F403

if TYPE_CHECKING:
    from oploom import ops as ops
    from oploom.api.extending import register_operator as register_operator
    from oploom.api.loading import load as load
    from oploom.api.model import Model as Model
    from oploom.api.operators import compile as compile
    from oploom.api.operators import run as run
    from oploom.devices import register_device as register_device
    from oploom.engine.generation import Stats as Stats
    from oploom.engine.logprobs import TokenLogprob as TokenLogprob
    from oploom.engine.results import Completion as Completion
    from oploom.engine.results import Delta as Delta
    from oploom.engine.results import ToolCall as ToolCall
    from oploom.engine.results import Usage as Usage
    from oploom.engine.streams import Stream as Stream
    from oploom.graph import GraphBuilder as GraphBuilder
    from oploom.graph.fusion import register_fusion as register_fusion
    from oploom.inspection import inspect as inspect
    from oploom.models import register_model as register_model
    from oploom.ops import Operator as Operator
    from oploom.ops import Quantized as Quantized
    from oploom.quantization.pipeline import quantize as quantize
    from oploom.runtime import Device as Device
    from oploom.runtime import Executor as Executor
    from oploom.runtime import Implementation as Implementation
    from oploom.runtime import KernelContext as KernelContext
    from oploom.runtime import Plan as Plan
    from oploom.runtime import Slot as Slot
    from oploom.tensor import Dim as Dim
    from oploom.tensor import Layout as Layout
    from oploom.tensor import Tensor as Tensor
    from oploom.tensor import TensorList as TensorList
    from oploom.tensor import TensorType as TensorType

__version__ = "0.1.0"

_EXPORTS = {
    "api.extending": ["register_operator"],
    "devices": ["register_device"],
    "graph.fusion": ["register_fusion"],
    "models": ["register_model"],
    "api.loading": ["load"],
    "api.model": ["Model"],
    "api.operators": ["compile", "run"],
    "engine.generation": ["Stats"],
    "engine.logprobs": ["TokenLogprob"],
    "engine.results": ["Completion", "Delta", "ToolCall", "Usage"],
    "engine.streams": ["Stream"],
    "graph": ["GraphBuilder"],
    "inspection": ["inspect"],
    "ops": ["Operator", "Quantized"],
    "quantization.pipeline": ["quantize"],
    "runtime": ["Device", "Executor", "Implementation", "KernelContext", "Plan", "Slot"],
    "tensor": ["Dim", "Layout", "Tensor", "TensorList", "TensorType"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
# Without `compile`, which would hide Python's own.
__all__ = sorted({*_HOMES, "ops", "OploomError"} - {"compile"})


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("oploom.ops")
    if name not in _HOMES:
        raise AttributeError(f"module 'oploom' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(f"oploom.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, "ops"})
