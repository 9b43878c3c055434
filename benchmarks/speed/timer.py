"""Measure samples per second in rounds that the parent process schedules."""

import time

import torch


class RoundTimer:
    """Times each iteration over :meth:`iterate_rounds`; its body must update ``sample_count``."""

    def __init__(self, connection, device):
        self.connection, self.device, self.sample_count = connection, device, 0

    def iterate_rounds(self):
        while self.connection.recv():
            self.sample_count, start = 0, self._get_synchronized_time()
            yield
            self.connection.send(self.sample_count / (self._get_synchronized_time() - start))

    def _get_synchronized_time(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()
