import hashlib
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoModel

from kgmsa.errors import ConfigError
from kgmsa.features import image_encoder, packing
from kgmsa.features.image_encoder import ImageEncoder
from kgmsa.features.networks import compute_network_hash
from kgmsa.features.pretrained import load_pretrained_model, load_tokenizer
from kgmsa.features.text_encoder import TextEncoder
from kgmsa.testing import write_tiny_encoder
from kgmsa.training.activation_checkpointing import enable_activation_checkpointing
from tests import media

CPU = torch.device("cpu")


def assert_matches_unbatched(encoder, reference, seed=0):
    rng = np.random.default_rng(seed)
    sizes = rng.permutation([*rng.integers(1, 9, 12), 0, 40])
    ids = torch.from_numpy(rng.integers(5, 100, sizes.sum()))
    texts = [text for text in ids.split(sizes.tolist()) if len(text)]
    expected = torch.cat([reference(input_ids=text[None]).last_hidden_state[0] for text in texts])
    tolerance = 1e-5 * expected.abs().max().item()
    torch.testing.assert_close(encoder(ids, sizes), expected, atol=tolerance, rtol=0)


def transform_embeddings(network, transform):
    network.embeddings.register_forward_hook(lambda _module, _inputs, states: transform(states))
    return network


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        *((name, {}) for name in ("mobilebert", "convbert", "fnet", "nystromformer")),
        *((name, {}) for name in ("xlnet", "squeezebert", "qwen3")),
        *((name, {"is_decoder": True}) for name in ("bert", "roberta")),
    ],
)
def test_pretrained_and_restored_encoders_match_unbatched_model(tmp_path, model_type, options):
    directory = write_tiny_encoder(tmp_path / "model", model_type, **options)
    reference, encoder = (
        AutoModel.from_pretrained(directory),
        TextEncoder.pretrained(str(directory)),
    )
    assert_matches_unbatched(encoder, reference)
    assert not encoder.uses_packing
    assert len(load_tokenizer(str(directory), 20).encode("a " * 99)) == 20

    encoder.save_config(tmp_path / "run")
    restored = TextEncoder.untrained(tmp_path / "run").eval()
    restored.load_state_dict(encoder.state_dict())
    assert_matches_unbatched(restored, reference, seed=1)
    assert restored.weights_hash() == encoder.weights_hash()


def test_restored_encoder_is_checked_with_loaded_weights(tmp_path):
    directory = write_tiny_encoder(tmp_path, "nystromformer")
    weights = TextEncoder.pretrained(str(directory)).state_dict()
    # Only this convolution reads the padding.
    without_convolution = {key: value * (".conv." not in key) for key, value in weights.items()}
    for state, expected in (
        (weights, packing.group_by_length),
        (without_convolution, packing.build_padded_buckets),
    ):
        model = torch.nn.ModuleDict({"encoder": TextEncoder.untrained(directory)})
        model.load_state_dict({f"encoder.{key}": value for key, value in state.items()})
        assert model["encoder"].build_blocks is expected


@pytest.mark.parametrize("scale", [1, 1e-4])
def test_batch_dependent_encoder_uses_batch_size_one(encoder, scale):
    def mix_samples(states):
        return states + scale * (states.mean(0) + states.mean(1, keepdim=True))

    network, reference = (
        transform_embeddings(load_pretrained_model(encoder), mix_samples) for _ in "ab"
    )
    text_encoder = TextEncoder(network)
    assert text_encoder.build_blocks is packing.split_by_text and not text_encoder.uses_packing
    assert_matches_unbatched(text_encoder, reference)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda states: states + torch.randn_like(states), "is not deterministic"),
        (lambda states: states * torch.nan, "NaN or infinite"),
        (lambda states: states[:, 1:], r"shape \[6, 32\] for 7 tokens"),
        (lambda states: int("x"), r"the bert text encoder rejects its input \(invalid literal"),
    ],
)
def test_unusable_text_encoder_raises_config_error(encoder, transform, message):
    network, rng_state = load_pretrained_model(encoder), torch.get_rng_state()
    with pytest.raises(ConfigError, match=message):
        TextEncoder(transform_embeddings(network, transform))
    assert torch.get_rng_state().equal(rng_state)


def test_unexpected_encoder_exception_keeps_its_type(encoder):
    network = transform_embeddings(load_pretrained_model(encoder), lambda states: states[..., 1:])
    with pytest.raises(RuntimeError) as raised:
        TextEncoder(network)
    assert raised.value.__notes__ == ["the forward pass of the bert text encoder failed"]


def test_check_ignores_and_preserves_training_mode_precision_and_rng(encoder, request):
    matmul = torch.backends.mkldnn.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "bf16"
    rng_state = torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16):
        text_encoder = TextEncoder(load_pretrained_model(encoder).train())
        TextEncoder.untrained(encoder).load_state_dict(text_encoder.state_dict())
    assert text_encoder.uses_packing and all(module.training for module in text_encoder.modules())
    assert matmul.fp32_precision == "bf16"
    assert torch.get_rng_state().equal(rng_state)


@pytest.mark.parametrize("is_decoder", [False, True])
def test_cached_states_are_invalidated_only_for_unpacked_encoders(tmp_path, is_decoder):
    encoder = TextEncoder.pretrained(str(write_tiny_encoder(tmp_path, is_decoder=is_decoder)))
    weights = b"".join(weight.detach().numpy().tobytes() for weight in encoder.parameters())
    assert (encoder.weights_hash() != hashlib.sha256(weights).hexdigest()) == is_decoder


def test_decoder_supports_activation_checkpointing(tmp_path):
    encoders = [TextEncoder.pretrained(str(write_tiny_encoder(tmp_path, "qwen3"))) for _ in "ab"]
    enable_activation_checkpointing(encoders[0])
    for encoder in encoders:
        encoder(torch.arange(5, 20), np.array([9, 6]))[:, 0].sum().backward()
    torch.testing.assert_close(*([p.grad for p in encoder.parameters()] for encoder in encoders))


def test_unsupported_tiny_model_type_raises_config_error(tmp_path):
    with pytest.raises(ConfigError, match="model_type='funnel'"):
        write_tiny_encoder(tmp_path, "funnel")


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("build_blocks", [packing.group_by_length, packing.split_by_text])
def test_unpadded_blocks_contain_each_token_once(build_blocks, seed):
    sizes = np.random.default_rng(seed).integers(0, 12, 50)
    blocks = build_blocks(sizes)
    assert sorted(np.concatenate([b.token_indices.ravel() for b in blocks])) == list(
        range(sizes.sum())
    )
    assert all((sizes[block.text_indices] == block.text_indices.shape[1]).all() for block in blocks)


def write_tiny_vit(directory, model_type):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.AutoConfig.for_model(model_type, image_size=16, patch_size=4, **sizes)
    processor = transformers.ViTImageProcessorPil(size={"height": 16, "width": 16})
    return media.write_network(directory, lambda: AutoModel.from_config(config), processor)


def generate_images(count):
    return np.random.default_rng(0).standard_normal((count, 3, 16, 16), np.float32)


def test_vit_mae_encodes_all_patches_in_spatial_order(tmp_path):
    encoder, images = ImageEncoder(write_tiny_vit(tmp_path, "vit_mae"), CPU), generate_images(3)
    output = AutoModel.from_pretrained(tmp_path, mask_ratio=0.0)(torch.from_numpy(images))
    expected = output.last_hidden_state[:, 1:].take_along_dim(output.ids_restore[..., None], 1)
    rng_state = torch.get_rng_state()
    np.testing.assert_allclose(encoder.encode(list(images), 4), expected.detach(), atol=1e-5)
    assert torch.get_rng_state().equal(rng_state)
    assert encoder.hash != compute_network_hash(encoder.network, encoder._processor)


def test_image_encoder_is_checked_at_load_time(tmp_path, monkeypatch):
    def load_encoder(transform):
        network = transform_embeddings(
            load_pretrained_model(write_tiny_vit(tmp_path, "vit")), transform
        )
        monkeypatch.setattr(image_encoder, "load_pretrained_model", lambda _source: network)
        return ImageEncoder(tmp_path, CPU)

    encoder, images = load_encoder(lambda states: states + states.mean(0)), generate_images(3)
    expected = [encoder.encode([image], 2)[0] for image in images]
    np.testing.assert_allclose(encoder.encode(list(images), 2), expected, atol=1e-6)
    with pytest.raises(ConfigError, match="is not deterministic"):
        load_encoder(lambda states: states + torch.randn_like(states))
