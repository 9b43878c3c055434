"""Graphs of generated samples with a context or a target."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.processors import RobertaProcessing, TemplateProcessing
from torch_geometric.data import Batch

from kgmsa.data import ConnectNodeTypes, CrossModalEdges, GraphBuilder
from kgmsa.data.collector import SampleCollector
from kgmsa.data.perturbations import RemoveModality
from kgmsa.schema import EVOKES, TOKEN_TO_WORD, Record
from kgmsa.testing.toys import TOY_LEXICON, get_toy_builder

TEXT_NODE_TYPES = "token", "word", *EVOKES


def create_builder(max_tokens=128, post_processor=None, segments=("target", "context")):
    tokenizer = Tokenizer.from_str(get_toy_builder().tokenizer.to_str())
    tokenizer.enable_truncation(max_tokens)
    if post_processor:
        tokenizer.post_processor = post_processor
    return replace(get_toy_builder(), tokenizer=tokenizer, segments=segments)


def build_dataset(builder, *records):
    records = [replace(record, id=str(index)) for index, record in enumerate(records)]
    return builder.build_dataset(SampleCollector().collect(records))


def decode_tokens(builder, graph):
    return " ".join(map(builder.tokenizer.id_to_token, graph["token"].id.tolist()))


def get_words(graph, segment):
    spans = graph["word"].span[graph["word"].segment == segment]
    return [graph.text[start:end] for start, end in spans.tolist()]


@pytest.mark.parametrize(
    "post_processor",
    [
        None,
        RobertaProcessing(("[SEP]", 3), ("[CLS]", 2)),
        TemplateProcessing("$A", "$A $B:1"),
        TemplateProcessing(
            "$A [SEP] [CLS]:2", "$A [SEP] $B:1 [SEP]:1 [CLS]:2", [("[SEP]", 3), ("[CLS]", 2)]
        ),
    ],
    ids=["bert", "roberta", "no special tokens", "xlnet"],
)
def test_pair_encoding_equals_tokenizer_output(post_processor):
    builder = create_builder(post_processor=post_processor)
    expected = builder.tokenizer.encode("good zq", "awful dull")
    for field in "context", "target":
        [graph], _ = build_dataset(builder, Record("", "good zq", **{field: "awful dull"}))
        assert graph["token"].id.tolist() == expected.ids
        assert graph["token"].type_id.tolist() == expected.type_ids


def test_target_and_turns_are_separated_and_a_literal_separator_is_text():
    builder = create_builder()
    [graph, literal_separator_graph], _ = build_dataset(
        builder,
        Record("", "good", target="fine", context=["awful  bad", "", "@jack", "dull"]),
        Record("", "good", context="bad [SEP] dull"),
    )
    assert decode_tokens(builder, graph) == "[CLS] good [SEP] fine [SEP] awful bad [SEP] dull [SEP]"
    assert graph["token"].segment.tolist() == [0, 0, 0, 1, 1, 2, 2, 2, 2, 2]
    assert graph.text == "good\nfine\nawful bad\ndull"
    assert decode_tokens(builder, literal_separator_graph).count("[SEP]") == 2


def test_context_has_its_own_attribute_nodes_and_leaves_the_utterances_subgraph_unchanged():
    builder = create_builder()
    record = Record("", "wonderful", target="bad", context="awful")
    [graph, without_context], _ = build_dataset(builder, record, Record("", "wonderful"))
    [expected], _ = build_dataset(get_toy_builder(), record)
    subgraph = graph.subgraph({name: graph[name].segment == 0 for name in TEXT_NODE_TYPES})
    for actual in subgraph, without_context:
        for name in (*TEXT_NODE_TYPES, *expected.edge_types):
            for key, value in expected[name].items():
                assert np.array_equal(actual[name][key], value), (name, key)
    assert without_context.text == expected.text == "wonderful"
    polarity = graph["polarity"]
    assert polarity.id[polarity.segment == 2].tolist() == [0]
    assert 1 not in polarity.segment


@pytest.mark.parametrize("max_tokens", [4, 5, 9, 24])
def test_truncation_properties(max_tokens):
    rng, vocabulary = np.random.default_rng(max_tokens), [*TOY_LEXICON, "zqx", "é", "!"]

    def generate_text(max_words):
        return " ".join(rng.choice(vocabulary, rng.integers(max_words + 1)))

    records = [
        Record("", generate_text(12), target=generate_text(2), context=turns)
        for turns in ([generate_text(6) for _ in range(rng.integers(4))] for _ in range(40))
    ]
    builder = create_builder(max_tokens)
    dataset, counts = build_dataset(builder, *records)
    baseline, baseline_counts = build_dataset(replace(builder, segments=("target",)), *records)
    assert counts["texts_cut"] == baseline_counts["texts_cut"]
    truncated_count = 0
    for record, graph, expected in zip(records, dataset, baseline, strict=True):
        tokens, words = graph["token"], graph["word"]
        assert tokens.num_nodes <= max_tokens
        assert tokens.id[tokens.segment < 2].equal(expected["token"].id)
        context, retained = "\n".join(filter(None, record.context)), graph.text.split("\n", 2)[2:]
        assert context.endswith("".join(retained))
        truncated_count += context != "".join(retained)
        sources, targets = graph[TOKEN_TO_WORD].edge_index
        assert tokens.segment[sources].equal(words.segment[targets])
        assert set((words.segment == 2).nonzero().flatten().tolist()) <= set(targets.tolist())
        assert all(word in context for word in get_words(graph, 2))
        for node_type, edge_type in EVOKES.items():
            sources, targets = graph[edge_type].edge_index
            assert words.segment[sources].equal(graph[node_type].segment[targets])
    assert counts["contexts_cut"] == truncated_count > 0


def test_long_utterance_does_not_displace_the_target():
    builder = create_builder(8)
    [graph], counts = build_dataset(builder, Record("", "good " * 20, target="fine", context="bad"))
    assert decode_tokens(builder, graph) == "[CLS] good good good good [SEP] fine [SEP]"
    assert counts == {"texts_cut": 1, "contexts_cut": 1}


def test_batches_transforms_and_saving(tmp_path):
    builder = create_builder()
    records = Record("", "good fine", context="bad"), Record("", ""), Record("", "", target="dull")
    dataset, _ = build_dataset(builder, *records)
    batch, expected = dataset.batch([0, 1, 2]), Batch.from_data_list(list(dataset))
    assert batch.text == expected.text
    assert all(batch[name].segment.equal(expected[name].segment) for name in TEXT_NODE_TYPES)

    graph = CrossModalEdges(0.1)(ConnectNodeTypes()(dataset[0]))
    assert not graph["token"].segment[graph["token", "attended_by", "token"].edge_index[0]].any()
    assert torch.equal(*graph["word"].segment[graph["word", "adjacent_to", "word"].edge_index])
    assert RemoveModality("text", [2, 3])(dataset[0])["token"].segment.tolist() == [0, 0]

    builder.save(tmp_path / "builder")
    assert GraphBuilder.load(tmp_path / "builder").segments == builder.segments
