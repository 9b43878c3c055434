"""A corpus of any size, for the scaling benchmark."""

import numpy as np
import pandas as pd

from benchmarks.speed.workloads import MOSEI_SECONDS_PER_WORD, SHAPES
from kgmsa.datasets import Reader
from kgmsa.schema import Corpus, Record, Task
from kgmsa.settings import settings


@settings
class Options:
    times: int = 1


class RepeatedMosei(Reader):
    """MOSEI's transcripts repeated ``times`` times, with generated frames."""

    Options = Options

    def read(self, raw):
        return Corpus(Task(scale="mosi"), self._generate_records(pd.read_csv(raw / "label.csv")))

    def _generate_records(self, clips):
        rng, streams = np.random.default_rng(0), (SHAPES["mosei"].audio, SHAPES["mosei"].vision)
        noise = [
            rng.standard_normal((max_frames, width), np.float32) for max_frames, width, _ in streams
        ]
        for index, clip in enumerate(pd.concat([clips] * self.options.times).itertuples()):
            seconds = MOSEI_SECONDS_PER_WORD * len(clip.text.split())
            frames = [
                x[: int(seconds * stream[2]) + 1] for x, stream in zip(noise, streams, strict=True)
            ]
            # The index makes each text unique, which prevents cache hits.
            yield Record(str(index), f"{clip.text} {index}", clip.mode, clip.label, *frames)
