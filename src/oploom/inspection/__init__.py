"""What a plan is made of, and where its time and memory go."""

from oploom.inspection.models import inspect_model
from oploom.inspection.plans import inspect
from oploom.inspection.report import Report

__all__ = ["Report", "inspect", "inspect_model"]
