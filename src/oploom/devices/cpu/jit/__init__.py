"""Python functions that emit vector code, and the means to compile and load it."""
