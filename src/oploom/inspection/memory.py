"""Adds up the memory that a plan holds."""

from collections.abc import Iterable

from oploom.graph import Uses, Value
from oploom.graph.workspace import aligned, plan_workspace
from oploom.inspection.findings import Memory
from oploom.inspection.work import cache_bytes_per_token
from oploom.ops.fused import unrotated
from oploom.ops.paged import Paged
from oploom.runtime.compiler import Lowered
from oploom.runtime.constants import computed_constants


def count_memory(lowered: Lowered) -> Memory:
    program = lowered.program
    state = {storage for storage in Uses(program).mutated if storage.data is not None}
    read = {value.storage for node in program.nodes for value in node.inputs}
    constants = {storage for storage in read - state if storage.data is not None}
    computed = set(computed_constants(lowered))
    packed = {value for value in constants if lowered.uploads.get(value, value) in computed}
    caches = {n.inputs[0].storage for n in lowered.fused if isinstance(unrotated(n.op), Paged)}
    homes = {value.storage.home for node in program.nodes for value in node.outputs}
    workspaces = [plan_workspace(program, home) for home in homes]
    return Memory(
        packed_weights=_total(packed),
        other_constants=_total(constants - packed),
        state=_total(state),
        kv_cache_per_token=sum(cache_bytes_per_token(cache.type) for cache in caches),
        workspace=sum(each.size for each in workspaces),
        workspace_without_reuse=sum(
            aligned(value.type.nbytes) for each in workspaces for value in each.offsets
        ),
    )


def _total(storages: Iterable[Value]) -> int:
    return sum(storage.type.nbytes for storage in storages)
