"""Predictions as a table."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from kgmsa.data import GraphDataset
from kgmsa.runs.calibration import Calibration
from kgmsa.runs.inference import InferenceOutput
from kgmsa.runs.labels import decode_labels
from kgmsa.schema import SEQUENCE_NODES, Task
from kgmsa.utils.notebook import render_table
from kgmsa.utils.outputs import LABELED_PREDICTIONS, PREDICTIONS, write_output
from kgmsa.utils.tables import format_csv


@dataclass(frozen=True)
class Predictions:
    """The predictions of a model, with one row per sample in input order.

    Args:
        table: The columns ``id`` and ``prediction``; for classification, a calibrated
            ``p_<class>`` per class; and, if the model outputs them, ``score_<modality>`` and
            ``weight_<modality>``. For classification, ``score_<modality>`` is that modality's
            probability of the predicted class. If clips were transcribed, the last column is
            ``transcript``. A multilabel ``prediction`` joins the class names with ``|``, and
            ``score_<modality>`` refers to the most probable of them. For a store with labels,
            :func:`~kgmsa.predict` appends ``label``.
        skipped: The location and error message of each skipped row.
        notes: Messages for the user, such as which modalities were missing.
        embeddings: The input of the model's final head for each row of ``table``,
            ``[num_samples, channels]``; ``None`` unless it was requested.
    """

    table: pd.DataFrame
    skipped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    embeddings: np.ndarray | None = field(default=None, repr=False)

    @classmethod
    def build(
        cls, graphs: GraphDataset, inferred: InferenceOutput, task: Task, calibration: Calibration
    ) -> Self:
        """Build the table from a model's raw outputs.

        Args:
            graphs: The ``N`` graphs that the model was applied to.
            inferred: The model's outputs, whose ``scores`` have shape ``[N, num_outputs]``.
            task: The run's task, which provides the class names.
            calibration: Converts logits to probabilities and labels.

        Returns:
            The predictions, with ``N`` rows.
        """
        predicted_labels = calibration.predict_labels(inferred.scores)
        columns: dict[str, Any] = {"id": graphs.ids, "prediction": predicted_labels}
        if not task.is_regression:
            columns["prediction"] = decode_labels(task, predicted_labels)
            probabilities = calibration.predict_probabilities(inferred.scores).T
            columns |= {f"p_{name}": p for name, p in zip(task.classes, probabilities, strict=True)}
        for branch, scores in inferred.unimodal.items():
            branch_scores = scores[:, 0]
            if not task.is_regression:
                probabilities = expit(scores) if task.multilabel else softmax(scores, axis=1)
                top_classes = calibration.predict_top_class(inferred.scores)
                branch_scores = probabilities[np.arange(len(scores)), top_classes]
            if branch in SEQUENCE_NODES:
                branch_scores = np.where(
                    graphs.sizes(SEQUENCE_NODES[branch]) > 0, branch_scores, np.nan
                )
            columns[f"score_{branch}"] = branch_scores
        columns |= {f"weight_{modality}": weight for modality, weight in inferred.weights.items()}
        return cls(pd.DataFrame(columns), embeddings=inferred.embeddings)

    def __len__(self) -> int:
        return len(self.table)

    def _repr_html_(self) -> str:
        return render_table(self.table, [*self.notes, *(f"skipped {row}" for row in self.skipped)])

    def to_csv(self) -> str:
        """Serialize :attr:`table` as CSV.

        Returns:
            The CSV text, in which cells that a spreadsheet would evaluate as formulas are escaped.
        """
        return format_csv(self.table, "%.7g")

    def save(self, path: str | Path) -> None:
        """Write the output of :meth:`to_csv` atomically.

        Args:
            path: The output file.
        """
        output_format = LABELED_PREDICTIONS if "label" in self.table else PREDICTIONS
        write_output(path, self.to_csv(), output_format)
