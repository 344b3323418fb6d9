"""The HTTP server: a thin layer over `oploom.protocols`.

This module imports nothing, so that the command line can read `settings` without the web stack.
"""
