"""The instruction sets that kernels are compiled for. Only this file names their instructions."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from llvmlite import binding, ir

from oploom.devices.cpu.jit.values import (
    F32,
    I8,
    I16,
    I32,
    LANES,
    U8,
    U32,
    Value,
    builder,
    call_declared,
    constant,
    fma,
    intrinsic,
    ir_type,
    join,
    select,
    shuffle,
)
from oploom.errors import DeviceError
from oploom.host import arm


@dataclass(frozen=True)
class Target:
    """A CPU, as far as kernels care. The dot products work on 16 words of 32 bits.

    Where `features` lacks an instruction, plain vector code gives the same result.
    """

    name: str
    cpu: str
    features: tuple[str, ...]
    register_bits: int
    vectors: int
    """How many 16-lane vectors a register tile may hold, leaving room for temporaries."""
    byte_pairs: bool = False
    """Whether int8 products go through `pair_products`, for want of a real dot product."""
    bfloat16_pairs: bool = False
    """Whether `dot_bfloat16` is faster than widening."""
    signed_bytes: bool = False
    """Whether `dot_bytes` takes both sides as signed."""
    tuning: tuple[str, ...] = ()
    triple: str = ""

    @property
    def converts_half(self) -> bool:
        return "f16c" in self.features or self.architecture == "aarch64"

    @property
    def architecture(self) -> str:
        return _architecture(self.triple)

    def multiplier(self, word: Value) -> Value:
        """A word as one side of a product. Only the first lane counts, so `splat` it."""
        if self.architecture != "aarch64":
            return word.splat(LANES)
        # Arm multiplies by one lane for free. LLVM would rather copy the word to all as it loads.
        register = shuffle(word, constant(0, I32), [0, 1, 1, 1])
        return _hidden(register, "=w,0", side_effect=False)

    def dot_bytes(self, sums: Value, a: Value, b: Value) -> Value:
        """Add to each sum the four products of its word's bytes. Those of `b` are signed."""
        if self._has_vnni:
            name = f"llvm.x86.avx512.vpdpbusd.{self.register_bits}"
            return self._by_register(name, sums, sums, a, b)
        if "dotprod" in self.features:
            name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
            return self._by_register(name, sums, sums, a.view(I8), b.view(I8))
        products = a.view(I8 if self.signed_bytes else U8).to(I16) * b.view(I8).to(I16)
        pairs = products[0::2].to(I32) + products[1::2].to(I32)
        return sums + (pairs[0::2] + pairs[1::2])

    def dot_shorts(self, sums: Value, a: Value, b: Value) -> Value:
        """Add to each sum the two products of its word's int16 halves. `b` is a `multiplier`."""
        if self._has_vnni:
            name = f"llvm.x86.avx512.vpdpwssd.{self.register_bits}"
            return self._by_register(name, sums, sums, a, b)
        if "avx2" in self.features:
            return sums + self._by_register("llvm.x86.avx2.pmadd.wd", a, a.view(I16), b.view(I16))
        if self.architecture == "aarch64":
            return _dot_shorts_by_element(sums, a.view(I16), b.view(I16))
        products = a.view(I16).to(I32) * b.view(I16).to(I32)
        return sums + (products[0::2] + products[1::2])

    def dot_bfloat16(self, sums: Value, a: Value, b: Value) -> Value:
        """Add to each sum the two products of its word's bfloat16 halves."""
        if "avx512bf16" in self.features:
            return self._by_register("llvm.x86.avx512bf16.dpbf16ps.512", sums, sums, a, b)
        a, b = a.view(U32), b.view(U32)
        sums = fma((a >> 16 << 16).view(F32), (b >> 16 << 16).view(F32), sums)
        return fma((a << 16).view(F32), (b << 16).view(F32), sums)

    def pair_products(self, unsigned: Value, signed: Value) -> Value:
        """32 int16, each the sum of two products of bytes. The caller must rule out overflow."""
        if "avx2" in self.features:
            name = "llvm.x86.avx2.pmadd.ub.sw"
            return self._by_register(name, signed.view(I16), unsigned.view(U8), signed.view(I8))
        products = unsigned.view(U8).to(I16) * signed.view(I8).to(I16)
        return products[0::2] + products[1::2]

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        """The bytes of a table of 16, at 64 indices."""
        entries = constant([entry % 256 for entry in table] * 4, U8)
        if "avx2" in self.features:
            name = "avx512.pshuf.b.512" if self.register_bits == 512 else "avx2.pshuf.b"
            return self._by_register(f"llvm.x86.{name}", indices, entries, indices)
        if self.architecture == "aarch64":
            return self._by_register("llvm.aarch64.neon.tbl1.v16i8", indices, entries, indices)
        found = [entries[index] for index in range(len(table))]
        for bit in (1, 2, 4, 8):
            pairs = zip(found[::2], found[1::2], strict=True)
            found = [select((indices & bit).eq(0), low, high) for low, high in pairs]
        return found[0]

    def settle(self, x: Value) -> Value:
        """The same value, computed by now. It keeps LLVM from regrouping sums until they spill."""
        if not self.features:
            return x
        kind = "=w,0" if self.architecture == "aarch64" else "=v,0"
        return join([_hidden(piece, kind, side_effect=True) for piece in self._registers(x)])

    def pause(self) -> None:
        """Tell the core that this thread is spinning."""
        if self.architecture == "x86_64":
            call_declared("llvm.x86.sse2.pause", ir.VoidType(), [])
        elif self.architecture == "aarch64":
            call_declared("llvm.aarch64.isb", ir.VoidType(), [ir_type(I32)(15)])

    @property
    def _has_vnni(self) -> bool:
        return "avx512vnni" in self.features or "avxvnni" in self.features

    def _by_register(self, name: str, like: Value, *arguments: Value) -> Value:
        """Call an intrinsic on each register's worth of 512-bit arguments."""
        lanes = like.lanes * self.register_bits // 512
        pieces = zip(*map(self._registers, arguments), strict=True)
        return join([intrinsic(name, like.dtype, lanes, *piece) for piece in pieces])

    def _registers(self, x: Value) -> list[Value]:
        lanes = self.register_bits // (8 * x.dtype.itemsize)
        return [x[start : start + lanes] for start in range(0, x.lanes, lanes)]


def _dot_shorts_by_element(sums: Value, a: Value, b: Value) -> Value:
    """Arm has no product of pairs, so the first halves and the second each get an smlal."""
    for half in range(2):
        products = []
        for start in range(0, 2 * LANES, LANES):
            eight = _hidden(a[start + half : start + LANES : 2], "=w,0", side_effect=False)
            for four in eight[:4], eight[4:]:
                name = "llvm.aarch64.neon.smull.v4i32"
                products.append(intrinsic(name, I32, 4, four, b[[half] * 4]))
        sums += join(products)
    return sums


def _hidden(x: Value, constraint: str, side_effect: bool) -> Value:
    """The same register, through empty assembly that LLVM cannot see into."""
    kind = ir.FunctionType(x.ir.type, [x.ir.type])
    call = builder().asm(kind, "", constraint, [x.ir], side_effect)
    if not side_effect:
        call.attributes.add("readnone")  # So that equal ones merge.
    return Value(call, x.dtype, x.lanes)


_V3 = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl", "avx512vnni")
# LLVM otherwise splits 512-bit vectors and vpdpwssd in two.
_WHOLE = ("-prefer-256-bit", "+fast-dpwssd")

TARGETS = {
    target.name: target
    for target in (
        Target(
            "avx512bf16",
            "x86-64-v4",
            (*_V4, "avx512bf16"),
            register_bits=512,
            vectors=28,
            bfloat16_pairs=True,
            tuning=_WHOLE,
        ),
        Target("avx512", "x86-64-v4", _V4, register_bits=512, vectors=28, tuning=_WHOLE),
        Target(
            "avxvnni", "x86-64-v3", (*_V3, "avxvnni"), register_bits=256, vectors=7, tuning=_WHOLE
        ),
        Target("avx2", "x86-64-v3", _V3, register_bits=256, vectors=7, byte_pairs=True),
        Target("neon", "", ("dotprod",), register_bits=128, vectors=7, signed_bytes=True),
        Target("generic", "", (), register_bits=128, vectors=4),
    )
}
"""The fastest first."""


@cache
def supported_targets() -> list[Target]:
    is_arm = _architecture() == "aarch64"
    features = {"dotprod": arm.has_dot_product()} if is_arm else binding.get_host_cpu_features()
    return [t for t in TARGETS.values() if all(features.get(name) for name in t.features)]


def choose_target(name: str | None = None) -> Target:
    """The named target, or that of OPLOOM_CPU_TARGET, or else the best that this CPU has."""
    offered = {target.name: target for target in supported_targets()}
    name = name or os.environ.get("OPLOOM_CPU_TARGET") or next(iter(offered))
    if name not in offered:
        raise DeviceError(f"This CPU has no target {name!r}. It has: {', '.join(offered)}.")
    return offered[name]


def _architecture(triple: str = "") -> str:
    # That of the process, not of the machine: Windows on Arm also runs an x86 Python.
    machine = (triple or binding.get_process_triple()).partition("-")[0]
    return "aarch64" if machine == "arm64" else machine
