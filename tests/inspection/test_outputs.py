"""The pictures, the trace and the dict."""

import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest

import oploom

SVG = "{http://www.w3.org/2000/svg}"


@pytest.mark.parametrize("fold", [True, False])
def test_both_pictures_have_the_same_edges(report, fold):
    picture, source = ElementTree.fromstring(report.svg(fold=fold)), report.dot(fold=fold)
    edges = picture.findall(f"{SVG}path")
    assert len(edges) == source.count(" -> ")
    dashed = [edge for edge in edges if edge.get("stroke-dasharray", "none") != "none"]
    # In both columns, a layer's result goes to the next one's norm and to its residual.
    assert len(dashed) == source.count("dashed") == (4 if fold else 0)
    if not fold:
        assert len(edges) == sum(len(each.sources) for each in [*report.written, *report.nodes])


def test_odd_names_stay_text(limits):
    name = '<b>&"\\N\x1b'
    builder = oploom.GraphBuilder(name, ["x"], [name])
    builder.add(oploom.ops.Silu(), ["x"], [name])
    plan = oploom.compile(builder.build(), "reference")
    report = oploom.inspect(plan, np.ones(4, np.float32), rounds=1, limits=limits)

    texts = [each.text for each in ElementTree.fromstring(report.svg()).iter(f"{SVG}text")]
    assert texts.count('<b>&"\\N\\x1b') == 3
    assert "\x1b" not in report.text() + report.dot()
    outside_strings = re.sub(r'"(?:[^"\\]|\\.)*"', "", report.dot())
    assert not set(outside_strings) & set('<&"\\')


def test_the_slices_of_a_trace_nest(report):
    events = json.loads(json.dumps(report.trace(), allow_nan=False))["traceEvents"]
    tracks = {e["args"]["name"]: e["tid"] for e in events if e["name"] == "thread_name"}
    assert list(tracks) == ["prefill", "decode"]
    for call in report.calls:
        slices = [e for e in events if e["ph"] == "X" and e["tid"] == tracks[call.name]]
        assert slices[0]["dur"] == pytest.approx(call.kernel_seconds * 1e6, abs=0.1)
        open_until, latest = [slices[0]["dur"]], 0
        for each in slices:
            start, end = each["ts"], each["ts"] + each["dur"]
            while len(open_until) > 1 and open_until[-1] <= start:
                open_until.pop()
            assert latest <= start <= end <= open_until[-1]
            open_until.append(end)
            latest = start
        kernels = [each["dur"] for each in slices if each["cat"] == "kernel"]
        assert sum(kernels) == slices[0]["dur"]
        assert sum(each["cat"] == "node" for each in slices) == len(report.nodes)


def test_the_dict_has_a_cost_for_each_node(report):
    data = json.loads(json.dumps(report.as_dict(), allow_nan=False))
    assert [len(call["costs"]) for call in data["calls"]] == [len(data["nodes"])] * 2
    head = data["calls"][1]["costs"][-1]
    assert head["seconds"] == sum(kernel["seconds"] for kernel in head["kernels"])
    assert head["bound"] == "read"
    assert head["share_of_limit"] == pytest.approx(head["work"]["bytes"] / head["seconds"] / 20e9)
