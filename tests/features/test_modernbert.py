import numpy as np
import pytest
import torch
from transformers import AutoModel

from kgmsa.features.text_encoder import TextEncoder
from kgmsa.nn.backends import use_reference_backend
from kgmsa.testing import toy_graphs, toy_model, write_tiny_encoder
from kgmsa.utils.device import DeviceConfig
from tests.helpers import assert_same_value_and_gradient
from tests.training.helpers import create_training_step


def write_modernbert(directory, local_attention):
    # Large weights make attention depend on the positions. Layers 1 and 2 are local.
    sizes = {"num_hidden_layers": 3, "initializer_range": 0.2, "local_attention": local_attention}
    return str(write_tiny_encoder(directory, "modernbert", **sizes))


@pytest.mark.parametrize("local_attention", [8, 13, 128])
def test_packed_states_and_gradients_match_the_huggingface_model(tmp_path, local_attention):
    directory = write_modernbert(tmp_path, local_attention)
    encoder = TextEncoder.pretrained(directory)
    reference = AutoModel.from_pretrained(directory, attn_implementation="eager")
    reference.load_state_dict(encoder.transformer.state_dict(keep_vars=True), assign=True)
    sizes = np.array([*np.random.default_rng(local_attention).integers(1, 20, 8), 0, 70])
    ids = torch.randint(5, 100, (sizes.sum(),))
    texts = [text for text in ids.split(sizes.tolist()) if len(text)]

    expected = torch.cat([reference(text[None]).last_hidden_state[0] for text in texts])
    assert encoder.uses_packing and len(encoder.build_blocks(sizes)[0].token_indices) < len(texts)
    for is_reference in False, True:
        with use_reference_backend(is_reference):
            states = encoder(ids, sizes)
        torch.testing.assert_close(states, expected, atol=1e-5, rtol=1e-4)
        assert_same_value_and_gradient(states.mean(0), expected.mean(0), [*encoder.parameters()])

    encoder.save_config(tmp_path / "run")
    restored = TextEncoder.untrained(tmp_path / "run").eval()
    restored.load_state_dict(encoder.state_dict())
    assert restored(ids, sizes).equal(encoder(ids, sizes))


@pytest.mark.parametrize("excess_token_count", [0, 1])
def test_cuda_graph_requires_texts_within_the_local_window(tmp_path, capsys, excess_token_count):
    radius = int(toy_graphs().sizes("token").max()) - 1 - excess_token_count
    model = toy_model("text")
    model.sequences.encoder = TextEncoder.pretrained(write_modernbert(tmp_path, 2 * radius))
    device_config = DeviceConfig.resolve("cpu", "fp32")
    training_step, _ = create_training_step(model, device_config, lambda function: function)
    is_disabled = f"requires max_tokens <= {radius + 1}" in capsys.readouterr().err
    assert is_disabled == (training_step.runner is None) == bool(excess_token_count)
