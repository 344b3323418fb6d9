"""The kernels of the CPU device, and the parts that they share."""
