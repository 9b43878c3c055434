import dataclasses

import numpy as np
import pytest

from kgmsa import Record
from kgmsa.data import CrossModalEdges
from kgmsa.data.collector import MAX_CHARACTERS, MAX_FRAMES, SampleCollector
from kgmsa.errors import DataError
from kgmsa.knowledge import KnowledgeConfig
from kgmsa.schema import ATTRIBUTE_NAMES, EVOKED_BY, EVOKES, TOKEN_TO_WORD
from kgmsa.testing import toy_graphs
from kgmsa.testing.toys import get_toy_builder


@pytest.mark.filterwarnings("ignore:The node types .* are isolated")
def test_every_graph_is_valid_and_has_every_type():
    dataset = toy_graphs()
    for graph in dataset:
        assert graph.validate(raise_on_error=True)
        assert graph.metadata() == dataset[0].metadata()
        for node_type in EVOKES:
            edges, reverse = graph[EVOKES[node_type]], graph[EVOKED_BY[node_type]]
            assert edges.edge_index.flip(0).equal(reverse.edge_index)
            assert edges.edge_index[1].unique().tolist() == list(range(graph[node_type].num_nodes))
    assert dataset[-1]["word"].num_nodes == dataset[-1]["audio"].num_nodes == 0


def test_token_edges_connect_overlapping_words():
    graph = toy_graphs([Record("a", "good"), Record("b", "Believe me, xy [SEP] good")])[1]
    tokens = [get_toy_builder().tokenizer.id_to_token(i) for i in graph["token"].id]
    words = [graph.text[start:end] for start, end in graph["word"].span]
    pairs = [(tokens[token], words[word]) for token, word in graph[TOKEN_TO_WORD].edge_index.T]
    assert pairs[:4] == [
        ("believe", "Believe me"),
        ("me", "Believe me"),
        ("x", "xy"),
        ("##y", "xy"),
    ]
    assert pairs[-1] == ("good", "good") and tokens.count("[SEP]") == 1


def compute_edge_weights(texts, train_count, **knowledge):
    config = KnowledgeConfig(stem=False, smoothing=0, **knowledge)
    linker = dataclasses.replace(get_toy_builder().linker, knowledge=config)
    matches = linker.match_words(texts)
    tables = linker.fit(matches, np.arange(train_count)).build_word_tables(matches)
    weights = {}
    for node_type, names in ATTRIBUTE_NAMES.items():
        edges = tables[f"{node_type}_edges"]
        for sample, source, target, weight in zip(
            edges.get_sample_indices(), *edges.columns.values(), strict=True
        ):
            word = matches.keys[matches.word_features.offsets[sample] + source]
            attribute = names[
                tables[node_type].columns["id"][tables[node_type].offsets[sample] + target]
            ]
            weights[word, attribute] = weight
    return weights


def test_edge_weights_combine_ppmi_and_lexicon_floor():
    texts = ["the rain awful", "the sun good", "superb rain"]
    edges = compute_edge_weights(texts, train_count=2, floor=0.25)
    # P(negative | "rain") = 1 / 2 and P(negative) = 3 / 12.
    assert edges["rain", "negative"] == pytest.approx(np.log(2))
    assert edges["superb", "positive"] == edges["superb", "extreme"] == 0.25
    assert {attribute for word, attribute in edges if word in ("the", "rain")} == {
        "negative",
        "extreme",
    }


def test_an_attribute_counts_once_for_each_word_that_evokes_it():
    edges = compute_edge_weights(["rain awful awful good", "sun good"], train_count=2)
    # P(negative | "rain") = 2 / 6 and P(negative) = 8 / 28.
    assert edges["rain", "negative"] == pytest.approx(np.log((2 / 6) / (8 / 28)))


def test_padding_is_stripped_and_non_finite_values_are_counted():
    frames = np.array([[0, 0], [1, np.nan], [0, 0], [-np.inf, 1e300], [0, 0], [0, 0]])
    collector = SampleCollector()
    audio = collector.collect([Record("a", "", audio=frames)]).sequences["audio"].columns["x"]
    np.testing.assert_equal(audio, [[1, np.nan], [0, 0], [np.nan, np.nan]])
    assert sorted(collector.counts.values()) == [3, 3]


@pytest.mark.parametrize(
    "second_record, message",
    [
        (Record("a", "", "test"), "'a' occurs twice: in train and in test"),
        (Record("b\r=1+1", ""), "without control characters"),
        (Record("b", np.nan), "not a string"),
        (Record("b", "", "dev"), "unknown split"),
        (Record("b", "x" * (MAX_CHARACTERS + 1)), "the limit is 100,000"),
        (Record("b", "", audio=np.ones((MAX_FRAMES + 1, 2))), "the limit is 20,000"),
        (Record("b", "", audio=np.ones((4, 3))), "audio of sample 'b' has 3 columns.* 2"),
        (Record("b", "", audio=np.ones(4)), "shape"),
    ],
)
def test_invalid_records_are_rejected(second_record, message):
    with pytest.raises(DataError, match=message):
        SampleCollector().collect([Record("a", "", "train", audio=np.ones((1, 2))), second_record])


@pytest.mark.parametrize("window", [None, 0, 0.2])
def test_cross_modal_edges_connect_nodes_within_window(window):
    graph = toy_graphs([Record("a", "good film", audio=np.ones((10, 12)))])[0]
    edges = CrossModalEdges(window)(graph)["audio", "attended_by", "token"].edge_index
    expected = [
        [frame, token]
        for frame in range(10)
        for token in range(4)
        if window is None
        or max(frame / 10 - (token + 1) / 4, token / 4 - (frame + 1) / 10) < window - 1e-9
    ]
    assert edges.T.tolist() == expected
    assert len(graph.edge_types) == 5
