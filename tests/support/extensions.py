"""The examples as modules, and registrations that end with their test."""

import importlib.util
import sys
from collections import Counter
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

from oploom import devices, models
from oploom.devices.cpu import CpuDevice
from oploom.graph import builder, fusion
from oploom.host.plugins import load_plugins

EXAMPLES = Path(__file__).parents[2] / "examples"


@cache
def example(path):
    name = Path(path).stem
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def private_registries():
    load_plugins()
    with (
        patch.dict(devices._factories),
        patch.dict(devices._instances, clear=True),
        patch.dict(models._FAMILIES),
        patch.dict(builder.PARAMETER_TYPES),
        patch.object(fusion, "_added_rules", list(fusion._added_rules)),
        patch.object(CpuDevice, "operators", CpuDevice.operators),
    ):
        yield


class CountingSimulator(example("simulated_device.py").Simulator):
    """It records its kernels, and the sizes of its copies. `extra` names more operators."""

    def __init__(self, *extra):
        super().__init__()
        self.operators |= dict.fromkeys(extra, self.launch)
        self.forget()

    def forget(self):
        self.uploads, self.downloads, self.launches = [], [], Counter()

    def copy_from_host(self, address, data):
        self.uploads.append(data.size)
        super().copy_from_host(address, data)

    def copy_to_host(self, data, address):
        self.downloads.append(data.size)
        super().copy_to_host(data, address)

    def launch(self, context):
        self.launches[context.node.op_type] += 1
        super().launch(context)
