"""Turns requests into steps of a plan, and logits into replies."""
