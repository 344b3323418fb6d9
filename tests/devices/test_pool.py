"""The thread pool under load, idle, oversubscribed and forked."""

import os
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

import oploom
from oploom import GraphBuilder, ops
from oploom.devices.cpu.kernel import Kernel
from oploom.devices.cpu.limits import measure_limits
from oploom.errors import DeviceError


@dataclass(frozen=True)
class CountVisits(Kernel):
    """Each task adds one to its own row."""

    in_place = True

    def task_count(self, counts, out):
        return counts.length

    def task(self, index, scratch, target, counts, out):
        counts.row(index).atomic_add(1)


def counting_plan(stages, threads):
    g = GraphBuilder("count", ["counts"], ["counts"])
    for _ in range(stages):
        g.add(CountVisits(), ["counts"], ["counts"])
    return oploom.compile(g.build(), threads=threads)


@pytest.mark.parametrize("threads", [1, 2, 3, 16])
def test_every_task_runs_exactly_once(threads):
    plan = counting_plan(200, threads)
    for tasks in (0, 1, 2, 3, 17, 1000):
        counts = np.zeros((tasks, 1), np.int64)
        for _ in range(10):
            plan(counts)
        assert (counts == 2000).all()


def test_each_stage_sees_all_of_the_one_before():
    g = GraphBuilder("chain", ["x0", "order"], ["x60"])
    for i in range(60):
        g.add(ops.GatherRows(), [f"x{i}", "order"], [f"moved{i}"])
        g.add(ops.AddTo(), [f"moved{i}", f"x{i}"], [f"moved{i}"])
        g.add(ops.Mul(0.5), [f"moved{i}"], [f"x{i + 1}"])
    random = np.random.default_rng(0)
    x, order = random.standard_normal((64, 2048), np.float32), random.permutation(64)
    expected = oploom.run(g.build(), x, order, device="reference")
    plan = oploom.compile(g.build(), threads=4)
    for _ in range(10):
        np.testing.assert_array_equal(plan(x, order), expected)


def test_python_threads_may_share_plans_and_pools():
    plans = [counting_plan(20, 2), counting_plan(30, 2)]

    def count(which):
        counts = np.zeros((50, 1), np.int64)
        for _ in range(50):
            plans[which](counts)
        return set(counts.ravel())

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(count, [0, 1, 0, 1])) == [{1000}, {1500}] * 2


def test_idle_workers_go_to_sleep():
    counting_plan(5, 3)(np.zeros((50, 1), np.int64))
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.1)
        if time.process_time() - before < 0.005:
            return
    pytest.fail("The workers still spin after ten seconds.")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_runs_kernels_while_the_parent_does():
    program = """
        import os, threading, numpy as np, oploom
        plan, x = oploom.compile(oploom.ops.Mul(2), threads=2), np.ones(1 << 20, np.float32)
        plan(x)
        def keep_busy():
            while True:
                plan(x)
        threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range(10):
            if (child := os.fork()) == 0:
                os._exit(0 if (np.asarray(plan(x)) == 2).all() else 1)
            assert os.waitpid(child, 0)[1] == 0
        print("done")
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    assert subprocess.check_output(command, text=True, timeout=60) == "done\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_in_the_middle_of_compiling_says_so():
    program = """
        import os, threading, numpy as np, oploom
        from oploom.devices.cpu.jit import loader
        inside, forked = threading.Event(), threading.Event()
        def compile_slowly():
            with loader._using_llvm():
                inside.set()
                forked.wait()
        threading.Thread(target=compile_slowly).start()
        inside.wait()
        if os.fork() == 0:
            try:
                oploom.run(oploom.ops.Silu(), np.ones(3, np.float32))
            except oploom.OploomError as error:
                print(error, flush=True)
            os._exit(0)
        forked.set()
        os.wait()
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    assert "forked while" in subprocess.check_output(command, text=True, timeout=60)


@pytest.mark.parametrize("threads", [0, -1, 1.5, True, 5000])
def test_a_bad_thread_count_is_refused(threads):
    with pytest.raises(DeviceError, match="threads"):
        oploom.compile(ops.Silu(), threads=threads)


def test_limits_are_in_the_range_of_real_machines():
    limits = measure_limits(1)
    assert 0.1 < limits.read_gb_per_s < 1000
    assert 0.1 < limits.int8_gops < 10_000
