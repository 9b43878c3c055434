"""Replay training steps as CUDA graphs, after a self-check against eager execution.

An eager step launches thousands of small kernels, and the GPU mostly waits for the host.
"""

from kgmsa.training.cuda_graph.capture import Capture, CUDACapture
from kgmsa.training.cuda_graph.runner import CUDAGraphRunner, create_runner

__all__ = ["CUDACapture", "CUDAGraphRunner", "Capture", "create_runner"]
