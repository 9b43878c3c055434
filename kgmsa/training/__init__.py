"""The training loop, shared by all models."""

from kgmsa.training.trainer import Callback, Trainer, TrainingResult

__all__ = ["Callback", "Trainer", "TrainingResult"]
