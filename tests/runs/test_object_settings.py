import json

import pytest
import torch
from torch_geometric.transforms import BaseTransform

from kgmsa import data
from kgmsa.registry import TRANSFORMS, find_import_paths
from kgmsa.runs.object_settings import serialize_objects
from kgmsa.testing import toy_graphs
from kgmsa.testing.toys import create_toy_model_with_transforms


def serialize_transform(transform):
    return json.loads(json.dumps(serialize_objects({"transforms": [transform]})))["transforms"]


def get_tensors(graph):
    return {
        (key, name): value
        for key, storage in [*graph.node_items(), *graph.edge_items()]
        for name, value in storage.items()
        if torch.is_tensor(value)
    }


def test_public_transforms_have_built_in_names():
    # ShuffleModality takes a dataset, which settings cannot store.
    classes = {getattr(data, name) for name in data.__all__} - {data.ShuffleModality}
    transform_classes = [value for value in classes if issubclass(value, BaseTransform)]
    assert transform_classes
    assert [value for value in transform_classes if TRANSFORMS.find_name(value) is None] == []


@pytest.mark.parametrize(
    "transform",
    [
        data.ConnectNodeTypes(),
        data.CrossModalEdges(),
        data.CrossModalEdges(0.25, relations=[("audio", "token")]),
        data.DropFrames("audio", 0.5, seed=3),
        data.NoiseFrames("vision", 0.5),
        data.RemoveModality("audio"),
        data.RemoveModality("text", (2, 3)),
    ],
    ids=repr,
)
def test_built_in_instance_is_rebuilt_without_import_paths(transform):
    entries = serialize_transform(transform)
    assert not find_import_paths(entries)
    rebuilt = create_toy_model_with_transforms("hetero-gnn", transforms=entries).transform
    actual, expected = (toy_graphs(transform=value)[0] for value in (rebuilt, transform))
    torch.testing.assert_close(get_tensors(actual), get_tensors(expected), rtol=0, atol=0)


def test_subclass_and_modified_instance_remain_import_paths():
    class ConnectNodeTypes(data.ConnectNodeTypes):
        pass

    modified = data.CrossModalEdges()
    modified.forward = lambda graph: graph
    for transform in ConnectNodeTypes(), modified:
        assert find_import_paths(serialize_transform(transform))
