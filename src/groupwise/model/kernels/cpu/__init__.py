"""Kernels in C++ for a CPU, which are built for the processor at their first use."""
