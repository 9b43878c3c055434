import copy
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModel

from kgmsa.errors import ConfigError
from kgmsa.explanations.sample import record_inputs
from kgmsa.features.packing import pack_texts
from kgmsa.features.pretrained import load_tokenizer
from kgmsa.features.text_encoder import TextEncoder
from kgmsa.nn.backends import use_reference_backend
from kgmsa.nn.backends.huggingface import CompiledLayers
from kgmsa.testing import write_tiny_encoder
from kgmsa.training.activation_checkpointing import enable_activation_checkpointing
from tests.helpers import assert_same_value_and_gradient

PACKABLE_MODEL_TYPES = ["bert", "distilbert", "electra", "camembert", "roberta", "xlm-roberta"]


@pytest.mark.parametrize("model_type", [*PACKABLE_MODEL_TYPES, "mpnet"])
def test_batched_states_match_unbatched_model(tmp_path, model_type):
    encoder = TextEncoder.pretrained(str(write_tiny_encoder(tmp_path, model_type)))
    sizes = np.array([*np.random.default_rng(0).integers(1, 30, 20), 0, 130])
    ids = torch.randint(5, 100, (sizes.sum(),))
    texts = [text for text in ids.split(sizes.tolist()) if len(text)]
    reference = AutoModel.from_pretrained(tmp_path)
    unbatched_states = [reference(input_ids=text[None]).last_hidden_state[0] for text in texts]
    assert encoder.uses_packing == (model_type in PACKABLE_MODEL_TYPES)
    torch.testing.assert_close(
        encoder(ids, sizes), torch.cat(unbatched_states), atol=1e-5, rtol=1e-5
    )
    for mask in None, torch.tensor([[1, 1, 1, 0, 0]]):  # The wrapped model accepts 2D masks.
        actual, expected = (
            model(ids[None, :5], mask)[0] for model in (encoder.transformer, reference)
        )
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("text_count", [64, 200])
@pytest.mark.parametrize("seed", range(10))
def test_packing_contains_each_token_once_with_little_padding(seed, text_count):
    sizes = np.random.default_rng(seed).integers(3, 45, text_count)
    (block,) = pack_texts(sizes)
    assert sorted(block.token_indices[block.text_indices >= 0]) == list(range(sizes.sum()))
    assert block.token_indices.size < 1.06 * sizes.sum()


def test_missing_tokenizer_or_weights_raise_config_error(tmp_path):
    write_tiny_encoder(tmp_path)
    for path in tmp_path.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(ConfigError, match="no tokenizer that matches"):
        load_tokenizer(str(tmp_path), 64)
    save_file({"wrapper.weight": torch.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(ConfigError, match=r"lacks \d+ of its weights"):
        TextEncoder.pretrained(str(tmp_path))


def test_invalid_model_directory_error_contains_path(tmp_path):
    with pytest.raises(ConfigError, match=tmp_path.name):
        TextEncoder.pretrained(str(tmp_path))


def test_prepacked_weights_are_refreshed_after_updates(encoder):
    model, sizes = TextEncoder.pretrained(str(encoder)).eval(), np.array([5, 9])
    ids, weight = (
        torch.randint(5, 100, (14,)),
        model.transformer.encoder.layer[0].output.dense.weight,
    )

    def compute_states():
        with torch.no_grad():
            float32_states = model(ids, sizes)
            with torch.autocast("cpu", torch.bfloat16):
                torch.testing.assert_close(
                    model(ids, sizes).float(), float32_states, atol=0.06, rtol=0
                )
        return float32_states

    first = compute_states()
    with torch.no_grad():
        weight.normal_()
    second = compute_states()
    with torch.autocast("cpu", torch.bfloat16):
        model(ids, sizes)[:, 0].sum().backward()
    torch.optim.AdamW([weight], lr=1, fused=True).step()
    assert min((second - first).abs().max(), (compute_states() - second).abs().max()) > 0.3
    assert copy.deepcopy(model)(ids, sizes).equal(model(ids, sizes))


def test_compiled_layers_share_one_graph_for_every_shape(tmp_path, monkeypatch):
    graphs = []
    recording_compile = partial(
        torch.compile, backend=lambda graph, _: graphs.append(graph) or graph
    )
    monkeypatch.setattr(torch, "compile", recording_compile)
    eager = TextEncoder.pretrained(str(write_tiny_encoder(tmp_path, num_hidden_layers=3)))
    compiled = copy.deepcopy(eager)
    CompiledLayers(compiled.transformer)
    for text_count, max_length in (9, 90), (40, 20), (13, 60), (30, 150), (11, 31):
        sizes = np.random.default_rng(text_count).integers(max_length // 2, max_length, text_count)
        ids = torch.randint(5, 100, (sizes.sum(),))
        torch.testing.assert_close(compiled(ids, sizes), eager(ids, sizes))
    assert len(graphs) == 1


def test_compiled_layers_support_activation_checkpointing(encoder, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    models = [TextEncoder.pretrained(str(encoder)) for _ in range(2)]
    compiled = CompiledLayers(models[0].transformer)
    enable_activation_checkpointing(models[0])
    for model in models:
        model(torch.arange(5, 45), np.array([20, 20]))[:, 0].sum().backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in models))
    assert not compiled.failed


def test_encoder_created_in_inference_mode_returns_float32(encoder):
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        model = copy.deepcopy(TextEncoder.pretrained(str(encoder)))
        assert model(torch.arange(5, 9), np.array([4])).dtype == torch.float32


def test_compile_failure_is_logged_once(encoder, monkeypatch):
    def raise_compile_error(*arguments, **options):
        raise torch._dynamo.exc.TorchDynamoException("Triton is missing")

    monkeypatch.setattr(torch, "compile", lambda *arguments, **options: raise_compile_error)
    monkeypatch.setattr("kgmsa.utils.device.logger.warning", (messages := []).append)
    model, inputs = TextEncoder.pretrained(str(encoder)), (torch.arange(5, 9), np.array([4]))
    expected = model(*inputs)
    CompiledLayers(model.transformer)
    assert model(*inputs).equal(expected) and model(*inputs).equal(expected)
    assert len(messages) == 1 and "Triton is missing" in messages[0]


def test_encoder_stays_eager_without_the_private_compile_error_type(encoder, monkeypatch):
    model, inputs = TextEncoder.pretrained(str(encoder)), (torch.arange(5, 9), np.array([4]))
    expected = model(*inputs)
    monkeypatch.delattr("torch._dynamo.exc.TorchDynamoException")
    assert CompiledLayers(model.transformer).failed and model(*inputs).equal(expected)


@pytest.mark.parametrize("model_type", ["bert", "roberta", "mpnet", "convbert"])
def test_reference_backend_matches_fast_path(tmp_path, model_type):
    directory, sizes = str(write_tiny_encoder(tmp_path, model_type)), np.array([9, 0, 3, 20, 3])
    model, ids = TextEncoder.pretrained(directory), torch.randint(5, 100, (sizes.sum(),))
    with use_reference_backend():
        assert TextEncoder.pretrained(directory).weights_hash() == model.weights_hash()
        with record_inputs(model.transformer.get_input_embeddings()) as calls:
            expected = model(ids, sizes)
    # ConvBERT's convolution reads the padding, so its texts are never padded.
    expected_shapes = [(2, 3), (1, 9), (1, 20)] if model_type == "convbert" else [(4, 20)]
    assert [rows.shape for (rows,) in calls] == expected_shapes
    assert_same_value_and_gradient(model(ids, sizes), expected, list(model.parameters()))


@pytest.mark.parametrize("model_type", ["bert", "qwen3"])
def test_training_leaves_the_callers_model_unchanged(tmp_path, model_type):
    network = AutoModel.from_pretrained(write_tiny_encoder(tmp_path, model_type))
    ids = torch.arange(5, 20)

    def snapshot_network_state():
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            output = network(ids[None])
        return (
            [(type(module), module.training) for module in network.modules()],
            (network.config.to_dict(), network.config._attn_implementation),
            [(p.tolist(), p.requires_grad, p.grad) for p in network.parameters()],
            {key: value.tolist() for key, value in output.items() if torch.is_tensor(value)},
        )

    expected = snapshot_network_state()
    model = TextEncoder(network).train()
    model(ids, np.array([9, 6]))[:, 0].sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    model.requires_grad_(False)
    assert snapshot_network_state() == expected
    assert TextEncoder(network, copy=False).transformer is network
