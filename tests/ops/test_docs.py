"""The reference of operators is complete, and its examples run."""

import dataclasses
import re
from pathlib import Path

from oploom import ops

PAGE = (Path(__file__).parents[2] / "docs" / "operators.md").read_text(encoding="utf-8")


def test_the_examples_run_in_order():
    blocks, names = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL), {}
    assert blocks
    for block in blocks:
        exec(block, names)


def test_every_operator_is_listed_with_its_parameters_and_defaults():
    for name in set(ops.__all__) - {"Operator", "PerEntry", "Quantized"}:
        if dataclasses.is_dataclass(kind := getattr(ops, name)):
            written = re.search(rf"`{name}\((.*?)\)`( †)?", PAGE)
            assert written, name
            listed = [each.partition("=") for each in written[1].split(", ") if each]
            defaults = [
                (key, eval(text) if text else dataclasses.MISSING) for key, _, text in listed
            ]
            assert defaults == [(field.name, field.default) for field in dataclasses.fields(kind)]
            assert bool(written[2]) == kind.in_place, name
