import numpy as np
import pytest
import torch
from torch_geometric.data import Batch

from kgmsa import Record, Store
from kgmsa.data import CrossModalEdges
from kgmsa.errors import ConfigError
from kgmsa.explanations import draw_graph


def get_labels(figure):
    return [text.get_text() for text in figure.axes[0].texts]


def get_curves(figure):
    return {curves.get_label(): curves.get_paths() for curves in figure.axes[0].collections}


def test_curves_connect_the_boxes_of_their_nodes(demo_store):
    graph = Store(demo_store).dataset("train")[0]
    graph["topic"].update({"id": torch.tensor([1, 0]), "num_nodes": 2})
    graph["word", "about", "topic"].edge_index = torch.tensor([[0, 1], [1, 0]])
    figure = draw_graph(graph, node_names={"topic": ["food", "film"]})
    words = [graph.text[start:end] for start, end in graph["word"].span]
    labels_by_position = {text.get_position(): text.get_text() for text in figure.axes[0].texts}

    def find_label(point):
        same_row = [position for position in labels_by_position if position[1] == point[1]]
        return labels_by_position[min(same_row, key=lambda position: abs(position[0] - point[0]))]

    curves = get_curves(figure)["word about topic"]
    endpoints = [tuple(map(find_label, curve.vertices[[0, -1]])) for curve in curves]
    assert endpoints == [(words[0], "food"), (words[1], "film")]
    assert "about: word → topic; 2 edges" in figure._repr_svg_()


def test_long_sample_has_bounded_size(predictor):
    text = " ".join(f"w{index}" for index in range(500))
    frames = np.ones((600, predictor.run.builder.inputs["audio"].width))
    graph = CrossModalEdges()(predictor.graphs_of(Record("1", text, audio=frames))[0])
    figure = draw_graph(graph, first_word=2, max_words=10)
    labels = get_labels(figure)
    assert {"word (10 of 500)", "w2", "w11", "audio (600)", "0–49"} <= {*labels}
    assert "w12" not in labels and max(figure.get_size_inches()) < 12
    assert len(get_curves(figure)["audio attended_by token"]) <= 150


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("text", ["", r"$\bad{$ <b> 好吃"])
def test_any_text_is_drawn_literally(predictor, text):
    graph = predictor.graphs_of(text)[0]
    graph["word"].update({"span": torch.tensor([[0, len(text)]]), "num_nodes": 1})
    graph["token", "part_of", "word"].edge_index = torch.zeros(2, 0, dtype=torch.long)
    figure = draw_graph(graph)
    assert text in get_labels(figure) and "<b>" not in figure._repr_svg_()


def test_invalid_arguments_are_rejected(predictor):
    graphs = predictor.graphs_of(["good", "bad"])
    for invalid, description in [
        (graphs, "type GraphDataset"),
        (Batch.from_data_list(list(graphs)), "got a batch"),
        (graphs.batch([0]), "got a batch"),
    ]:
        with pytest.raises(ConfigError, match=f"one sample's graph.*{description}$"):
            draw_graph(invalid)
    with pytest.raises(ConfigError, match="first_word=1"):
        draw_graph(graphs[0], first_word=1)
