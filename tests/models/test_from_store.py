import pytest
import torch
from torch_geometric.data import Batch

from kgmsa import Record, Store
from kgmsa.errors import ConfigError, DataError
from kgmsa.models import KDMSA, MMKT, HeteroGNN, Targets
from kgmsa.runs.configuration import resolve_config
from kgmsa.testing import toy_graphs
from kgmsa.training.setup import TrainingComponents, create_graph_builder
from kgmsa.utils.device import DeviceConfig


@pytest.mark.parametrize(
    "name, model_class", [("mmkt", MMKT), ("kd-msa", KDMSA), ("hetero-gnn", HeteroGNN)]
)
def test_model_equals_the_initial_model_of_a_run(name, model_class, demo_store):
    store = Store(demo_store)
    store.name = "mosei"  # whose KD-MSA preset has model settings
    config = resolve_config(store, {"model": {"name": name, "channels": 16}, "seed": 3})
    builder, device_config = (
        create_graph_builder(store, config),
        DeviceConfig.resolve("cpu", "fp32"),
    )
    expected = TrainingComponents.prepare(store, config, builder, device_config).model
    torch.manual_seed(3)
    model = model_class.from_store(store, channels=16)
    assert model.config == expected.config
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize(
    "arguments, expected_message",
    [
        ({"chanels": 8}, "unknown setting 'model.chanels'"),
        ({"knowledge": torch.nn.Identity()}, "'model.knowledge' cannot be .* name or class"),
        ({"modalities": "audio"}, "MMKT needs text"),
        ({"modalities": ["text", "sound"]}, "modalities must be a subset"),
    ],
)
def test_invalid_argument_raises_config_error(arguments, expected_message, demo_store):
    with pytest.raises(ConfigError, match=expected_message):
        MMKT.from_store(demo_store, **arguments)


def test_encoder_must_have_the_vocabulary_of_the_store(demo_store, encoder):
    store = Store(demo_store)
    assert MMKT.from_store(store, encoder=encoder).sequences.encoder
    store.builder.tokenizer.add_tokens(["unseen"])
    with pytest.raises(ConfigError, match="has a different vocabulary"):
        MMKT.from_store(store, encoder=encoder)


def test_targets_fill_missing_unimodal_labels_and_reject_missing_labels():
    dataset = toy_graphs(
        [
            Record("a", "good", label=1, unimodal_labels={"audio": -2}),
            Record("b", "bad", label=-1),
            Record("c", "fine"),
        ]
    )
    targets = Targets.from_batch(Batch.from_data_list([dataset[0], dataset[1]]))
    assert targets.label.tolist() == targets.unimodal["text"].tolist() == [1, -1]
    assert targets.unimodal["audio"].tolist() == [-2, -1]
    with pytest.raises(DataError, match="1 of the batch's 3 samples have no label"):
        Targets.from_batch(Batch.from_data_list(list(dataset)))
    with pytest.raises(DataError, match="has no labels"):
        Targets.from_batch(dataset.batch([0]))
