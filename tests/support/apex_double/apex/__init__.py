"""A small stand-in for NVIDIA Apex 25.04, which cannot be installed without CUDA.

It behaves as Apex does wherever Apex is silently wrong, and raises on a wrong call order. The tests use real Apex
instead when that is importable.
"""

IS_DOUBLE = True
