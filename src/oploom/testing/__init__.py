"""The conformance suite, which the author of a device can run on it."""

from oploom.testing.conformance import OPERATORS, assert_close, check_device, check_operator
from oploom.testing.paged import check_paged

__all__ = ["OPERATORS", "assert_close", "check_device", "check_operator", "check_paged"]
