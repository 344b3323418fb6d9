"""`oploom inspect`, and device maps."""

import json
from xml.etree import ElementTree

import pytest

from oploom.cli import flags
from oploom.devices.cpu.limits import Limits


@pytest.fixture
def inspect(oploom, tiny_llama, monkeypatch):
    monkeypatch.setattr("oploom.devices.cpu.limits.measure_limits", lambda _: Limits(20.0, 200.0))
    return lambda *more: oploom("inspect", tiny_llama, "--rounds", 1, "--threads", 1, *more)


def test_it_shows_both_steps_and_writes_its_files(inspect, tmp_path):
    graph, trace = tmp_path / "plan.svg", tmp_path / "trace.json"
    status, out, err = inspect("--context", 64, "--graph", graph, "--trace", trace)
    assert (status, err) == (0, "")
    assert "prefill (tokens 63," in out and "decode (tokens 1," in out
    assert "KV cache for each token" in out and "model.layers.*." in out
    assert ElementTree.parse(graph).getroot().tag.endswith("svg")
    assert json.loads(trace.read_text())["traceEvents"]


def test_all_unfolds_the_tables_and_the_picture(inspect, tmp_path):
    out = inspect("--all", "--prompt-tokens", 8, "--graph", tmp_path / "plan.dot").out
    source = (tmp_path / "plan.dot").read_text()
    assert source.startswith("digraph") and "layers.*" not in out + source


def test_a_device_map_shares_out_the_layers(inspect):
    report = json.loads(inspect("--device", "reference=1,cpu=1", "--json").out)
    attention = [node for node in report["nodes"] if "PagedAttention" in node["operator"]]
    assert [node["device"] for node in attention] == ["reference", "cpu"]


def test_a_name_in_a_map_may_hold_ids():
    assert flags._parse_device("cuda:0,1=3, cpu=.5") == {"cuda:0,1": 3, "cpu": 0.5}


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--graph", "plan.png"], 2, "must end in .svg or .dot"),
        (["--trace", "no/such/folder/trace.json"], 2, "a folder that exists"),
        (["--device", "cpu=lots"], 2, "not a map of weights"),
        (["--device", "reference,cpu=1"], 2, "not a map of weights"),
        (["--device", "cpu=1,cpu=2"], 2, "names a device twice"),
        (["--device", "abacus=1"], 1, "Unknown device 'abacus'"),
        (["--device", "cpu=0"], 1, "needs a weight above 0"),
        (["--prompt-tokens", 600], 1, "1 to 512 prompt tokens"),
    ],
)
def test_a_mistake_is_one_line(inspect, arguments, status, message):
    assert message in inspect(*arguments).error(status)
