"""Graphs of operators, and the passes that rewrite them. Nothing here knows a device."""

from oploom.graph.builder import Graph, GraphBuilder, Operation
from oploom.graph.program import Node, Program, Uses, Value

__all__ = ["Graph", "GraphBuilder", "Node", "Operation", "Program", "Uses", "Value"]
