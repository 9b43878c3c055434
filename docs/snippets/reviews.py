import csv

from kgmsa.datasets import Reader
from kgmsa.schema import Corpus, Record, Task

CLASSES = ("bad", "good")


class Reviews(Reader):
    """Restaurant reviews in one CSV file."""

    def read(self, raw):
        with raw.open(encoding="utf-8", newline="") as file:
            records = [
                Record(row["id"], row["text"], row["split"], CLASSES.index(row["label"]))
                for row in csv.DictReader(file)
            ]
        return Corpus(Task(CLASSES), records, files=[raw])


class Slang(dict):
    """Each concept's value, from -1 to 1."""

    def __init__(self, language):
        super().__init__({"ace": 0.8, "meh": -0.3, "rip off": -0.9})
