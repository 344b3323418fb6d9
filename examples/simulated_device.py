"""An accelerator with memory of its own, simulated in NumPy.

Its addresses mean nothing to the host, so data reaches it only through its two copy calls.
"""

import numpy as np

import oploom
from oploom import Device, Implementation, ops

ALIGNMENT = 64


class Simulator(Device):
    type = "sim"
    ids = (0,)
    has_host_memory = False

    def __init__(self):
        self.blocks = {}
        self._next_address = ALIGNMENT
        plain = ["Add", "AddTo", "Embedding", "GatherRows", "Mul", "Multiply", "RMSNorm", "Silu"]
        attention = ["CacheWrite", "PagedAttention", "Rope", "RotaryAngles"]
        # What the table lacks, or `can_run` refuses, goes to the CPU.
        self.operators = dict.fromkeys(plain + attention, self.launch) | {
            "Linear": Implementation(self.launch, can_run=has_even_depth),
            "CatDirect": Implementation(self.launch, takes_strides=lambda node, position: True),
        }

    def allocate_bytes(self, size):
        address = self._next_address
        self._next_address += (size // ALIGNMENT + 1) * ALIGNMENT
        self.blocks[address] = np.full(size, 0xFF, np.uint8)  # New memory is not zeroed.
        return address

    def free(self, address):
        del self.blocks[address]

    def copy_from_host(self, address, data):
        self._bytes(address, data.size)[:] = data

    def copy_to_host(self, data, address):
        data[:] = self._bytes(address, data.size)

    def launch(self, context):
        """A real device would hand the addresses to its driver. This one borrows the NumPy body."""
        inputs = [self._array(context.input_value(i)) for i in range(context.num_inputs)]
        result = context.node.operator.run(*inputs)
        for i, values in enumerate(result if isinstance(result, tuple) else [result]):
            self._array(context.output_value(i))[...] = values

    def _array(self, tensor):
        """A tensor with reserved room is the corner of a block that has its capacity."""
        memory = self._bytes(tensor.data_ptr, tensor.memory_bytes)
        block = memory.view(tensor.dtype).reshape(tensor.capacity)
        return block[(*map(slice, tensor.shape), ...)]

    def _bytes(self, address, size):
        start = max(each for each in list(self.blocks) if each <= address)
        return self.blocks[start][address - start :][:size]


def has_even_depth(node):
    """Hardware has such limits. `can_run` sees the node's operator and types, never its data."""
    return node.input_types[0].shape[-1] % 2 == 0


def register():
    oploom.register_device(Simulator)


if __name__ == "__main__":
    from oploom.testing import check_device

    register()
    x = oploom.Tensor.copy(np.ones((2, 3), np.float32)).to("sim")
    print(oploom.run(ops.Mul(2), x, device="sim"))
    print({name: uses for name, uses in check_device("sim").items() if uses})
