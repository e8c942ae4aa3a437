"""A pretend GPU. Numbers are computed on the CPU, under the rules of a real device.

It refuses tensors of different devices in one operation, counts each time that the host would wait, gives the device
its own random generator, and records and replays graphs. It cannot see streams, memory pools, Triton, NCCL or speed.
"""

from pretend.device import PretendGPU

__all__ = ["PretendGPU"]
