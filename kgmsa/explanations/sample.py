"""One sample, preprocessed for a run's model, and the inputs that its layers receive."""

import html
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch_geometric.data import HeteroData

from kgmsa.data import GraphDataset
from kgmsa.models.wiring import to_device
from kgmsa.runs.predictor import Predictor
from kgmsa.schema import CONTEXT, SEGMENTS, TARGET, WORD, Record


class Sample:
    """A sample's graph, together with the predictor to explain.

    Args:
        predictor: The loaded run.
        graphs: A dataset from the predictor's ``graphs_of`` or ``graphs_in``.
        index: The index of the sample in ``graphs``.
    """

    def __init__(self, predictor: Predictor, graphs: GraphDataset, index: int = 0) -> None:
        self.predictor = predictor
        #: A dataset that contains only this sample.
        self.graphs: GraphDataset = graphs[[index]]
        #: The sample's graph, as a batch of one on the model's device.
        self.batch: HeteroData = to_device(self.graphs.batch([0]), predictor.device_config.device)
        #: The cleaned text; with a target or context, these follow it on separate lines.
        self.text: str = self.batch.text[0]
        #: The start and end offset of each word node in :attr:`text`, ``[num_words, 2]``.
        self.spans: np.ndarray = self.batch[WORD].span.cpu().numpy()
        self.words = [self.text[start:end] for start, end in self.spans]

    def get_segment_names(self, node_type: str) -> np.ndarray:
        """Return the segment name of each node.

        Args:
            node_type: A node type of :attr:`batch`. If it has no ``segment`` attribute, all its
                nodes belong to the utterance.

        Returns:
            ``utterance``, ``target`` or ``context`` for each node, ``[num_nodes]``.
        """
        nodes = self.batch[node_type]
        indices = nodes.segment.tolist() if "segment" in nodes else [0] * nodes.num_nodes
        return np.array(SEGMENTS, object)[indices]

    @cached_property
    def record(self) -> Record:
        """The sample's input record, with any image replaced by its extracted features."""
        samples, rows = self.graphs.samples, self.graphs.rows
        fields: dict[str, Any] = {}
        for modality in self.predictor.run.builder.inputs.keys() & samples.sequences.keys():
            columns = samples.sequences[modality].take(rows).columns
            if "x" in columns:
                fields[modality] = columns["x"]
            else:
                fields["attributes"] = tuple(samples.attribute_words[i] for i in columns["id"])
        for segment in {TARGET, CONTEXT} & samples.string_columns.keys():
            [fields[segment]] = samples.string_columns[segment].take(rows).to_strings()
        return Record(self.graphs.ids[0], samples.texts.take(rows).to_strings()[0], **fields)

    def run(self) -> None:
        """Run one forward pass without gradients, to trigger registered hooks."""
        with torch.no_grad():
            self.predictor.model(self.batch)

    def scores_without(
        self, removals: Iterable[Iterable[int]], end: int | None = None
    ) -> np.ndarray:
        """Run the model on variants of the text with words deleted.

        Each graph is rebuilt from the modified text, so the edges of deleted words are removed.

        Args:
            removals: For each variant, the indices in :attr:`words` to delete.
            end: Truncate the utterance to this number of characters.

        Returns:
            The regression predictions or the logits, ``[len(removals), num_outputs]``.
        """
        # The text is already unescaped, and cleaning would unescape it a second time.
        escape, records = partial(html.escape, quote=False), []
        for index, word_indices in enumerate(removals):
            text, target, context = split_segments(self._replace_with_spaces(word_indices))
            records.append(
                replace(
                    self.record,
                    id=str(index),
                    text=escape(text[:end]),
                    target=escape(target),
                    context=escape(context),
                )
            )
        with redirect_stderr(io.StringIO()):  # suppress duplicate warnings about the input
            graphs = self.predictor.graphs_of(records)
        return self.predictor.infer(graphs).scores

    def _replace_with_spaces(self, word_indices: Iterable[int]) -> str:
        characters = list(self.text)
        for start, end in self.spans[list(word_indices)]:
            characters[start:end] = " " * (end - start)
        return "".join(characters)


def split_segments(text: str) -> tuple[str, str, str]:
    """Split a graph's ``text`` into its utterance, target and context."""
    utterance, _, remainder = text.partition("\n")
    target, _, context = remainder.partition("\n")
    return utterance, target, context


@contextmanager
def record_inputs(layer: nn.Module) -> Iterator[list[tuple[Any, ...]]]:
    """Yield a list that collects the positional arguments of each call to ``layer``."""
    calls: list[tuple[Any, ...]] = []
    with layer.register_forward_pre_hook(lambda _, inputs: calls.append(inputs)):
        yield calls
