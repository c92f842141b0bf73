"""Checks and times the CUDA path; see docs/gpu.md."""
