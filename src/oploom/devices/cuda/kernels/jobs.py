"""One launch for independent jobs of any sizes, such as the entries of a batch operator."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from oploom.devices.cuda.kernels.common import await_inputs
from oploom.devices.cuda.kernels.tiles import WARPS
from oploom.devices.cuda.launching import Launcher

# Triton compiles a kernel anew for arguments that are 1, multiples of 16 or small. Shifted and
# marked with these bits, none is.
_MARKS = tl.constexpr(1 << 62 | 1)
_VECTOR_BYTES = tl.constexpr(16)
_VECTOR = tl.constexpr(8)


class Job(NamedTuple):
    """The arguments of a body, for programs numbered from 0. It gets the integers as int64."""

    programs: int
    tensors: Sequence[torch.Tensor]
    extents: Sequence[int]
    """Widths and steps, in elements. If all are whole vectors, loads and stores are too."""
    numbers: Sequence[int]
    factor: float = 0.0


def run_jobs(
    launcher: Launcher, body: Any, jobs: Iterable[Job], *constants: Any, **options: Any
) -> None:
    """Run `body(program, tensors, extents, numbers, factor, *constants)`.

    Only jobs whose tensors differ in dtype take launches of their own.
    """
    options.setdefault("num_warps", WARPS)
    constants = tuple(map(tl.constexpr, constants))
    by_dtypes = defaultdict(list)
    for job in jobs:
        if job.programs:
            by_dtypes[tuple(each.dtype for each in job.tensors)].append(job)
    for dtypes, group in by_dtypes.items():
        is_aligned = all(map(_is_aligned, group))
        ends = list(itertools.accumulate(job.programs for job in group))
        rows = [_words(job, is_aligned) for job in group]
        if len(group) == 1:  # Arguments spare the copy of a table.
            table, words = None, tuple(word << 1 | _MARKS.value for word in rows[0])
        else:
            numbers = [0, *ends[:-1], *itertools.chain(*rows)]
            table, words = launcher.table(np.array(numbers, np.int64)), None
        kinds = tuple(getattr(tl, str(dtype).removeprefix("torch.")) for dtype in dtypes)
        layout = kinds, len(group[0].extents), len(rows[0]), is_aligned
        launcher.run(
            _jobs, ends[-1:], words, table, len(group), *layout, body, constants, **options
        )


def _is_aligned(job: Job) -> bool:
    addresses = (tensor.data_ptr() % _VECTOR_BYTES.value for tensor in job.tensors)
    return not any(addresses) and not any(extent % _VECTOR.value for extent in job.extents)


def _words(job: Job, is_aligned: bool) -> list[int]:
    extents = (extent // _VECTOR.value if is_aligned else extent for extent in job.extents)
    factor = int(np.float32(job.factor).view(np.uint32))
    return [*(tensor.data_ptr() for tensor in job.tensors), *extents, *job.numbers, factor]


@triton.jit(do_not_specialize=["count"])
def _jobs(
    words: tl.tuple,
    table: tl.tensor,
    count: int,
    DTYPES: tl.constexpr,
    EXTENTS: tl.constexpr,
    WORDS: tl.constexpr,
    ALIGNED: tl.constexpr,
    BODY: tl.constexpr,
    CONSTANTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The table holds each job's first program, then each job's words."""
    await_inputs(OVERLAP)
    program = tl.program_id(0)
    if table is not None:
        job, end = 0, count
        while end - job > 1:
            middle = (job + end) // 2
            has_begun = tl.load(table + middle) <= program
            job, end = tl.where(has_begun, middle, job), tl.where(has_begun, end, middle)
        program -= tl.load(table + job).to(tl.int32)
        row = table + count + job * WORDS

    tensors, extents, numbers = (), (), ()  # type: tl.tuple, tl.tuple, tl.tuple
    for i in tl.static_range(WORDS):
        word = (words[i] ^ _MARKS) >> 1 if table is None else tl.load(row + i)
        if i < len(DTYPES):
            pointer = word.to(tl.pointer_type(DTYPES[i]))
            tensors += (tl.multiple_of(pointer, _VECTOR_BYTES) if ALIGNED else pointer,)
        elif i < len(DTYPES) + EXTENTS:
            extents += (word * _VECTOR if ALIGNED else word,)
        elif i < WORDS - 1:
            numbers += (word,)
    factor = word.to(tl.int32).to(tl.float32, bitcast=True)
    BODY(program, tensors, extents, numbers, factor, *tl.tuple(CONSTANTS))
