"""Runs the sources in csrc/cuda on the CPU. docs/cuda.md says what it checks."""
