"""Kernels in C++ for float32 on a CPU, which are built for the processor at their first use."""
