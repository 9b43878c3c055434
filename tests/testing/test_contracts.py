import pytest
from torch import nn
from torch_geometric.nn import HeteroConv, SAGEConv

from kgmsa.data import ConnectNodeTypes
from kgmsa.errors import ConfigError, DataError
from kgmsa.models import Model, NodeEncoder, Output
from kgmsa.schema import Task
from kgmsa.testing import check_model, toy_graphs, toy_model


class UnconnectedModel(Model):
    """Reads only the sample node's output, and does not apply ConnectNodeTypes."""

    def __init__(self, config, spec, encoder):
        super().__init__(config, spec, encoder)
        self.node_encoder = NodeEncoder.from_model(self, 4)
        edge_types = self.node_encoder.metadata()[1]
        self.conv = HeteroConv({edge_type: SAGEConv(4, 4) for edge_type in edge_types})
        self.head = nn.Linear(4, 1)

    def forward(self, batch):
        x_dict = self.conv(self.node_encoder(batch), self.node_encoder.get_edge_index_dict(batch))
        return Output(self.head(x_dict["sample"]).float())

    def loss(self, output, targets):
        return (output.scores[:, 0] - targets.label).square().mean()


class ConnectedModel(UnconnectedModel):
    def forward(self, batch):
        return super().forward(ConnectNodeTypes()(batch))


def test_missing_edge_type_error_names_the_required_statement():
    model = toy_model(UnconnectedModel)
    with pytest.raises(DataError, match=r"forward with `batch = ConnectNodeTypes\(\)\(batch\)`"):
        model(toy_graphs().batch([0]))


def test_model_instance_is_rejected():
    with pytest.raises(ConfigError, match="must be a name or a class"):
        check_model(toy_model(ConnectedModel))


def test_unused_parameters_are_rejected_by_default():
    with pytest.raises(AssertionError, match=r"has no gradient.*allow_unused_parameters=True"):
        check_model(ConnectedModel, tasks=[Task()])


@pytest.mark.parametrize(
    "model, arguments",
    [
        (UnconnectedModel, {"transforms": [ConnectNodeTypes()]}),
        ("mmkt", {"settings": {"knowledge": "RGATConv", "channels": 16}}),
    ],
)
def test_unused_parameters_can_be_allowed(model, arguments):
    check_model(model, **arguments, tasks=[Task()], allow_unused_parameters=True)


def test_allowing_unused_parameters_keeps_the_other_checks():
    class BatchDependentModel(ConnectedModel):
        def forward(self, batch):
            return Output(super().forward(batch).scores.cumsum(0))

    with pytest.raises(AssertionError, match="differs between batch_size=1"):
        check_model(BatchDependentModel, tasks=[Task()], allow_unused_parameters=True)
