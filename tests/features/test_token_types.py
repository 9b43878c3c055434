import numpy as np
import pytest
import torch
from transformers import AutoModel

from kgmsa.features.pretrained import load_tokenizer
from kgmsa.features.text_encoder import TextEncoder
from kgmsa.nn import CompleteEdges, Layout
from kgmsa.nn.backends import use_reference_backend
from kgmsa.testing import write_tiny_encoder

TEXT_PAIRS = [("how was the film", "good"), ("bad", "the film was not good"), "a single text"]


def encode_pairs(encoder_directory):
    encodings = load_tokenizer(str(encoder_directory), 64).encode_batch(TEXT_PAIRS)
    ids = torch.tensor([index for encoding in encodings for index in encoding.ids])
    type_ids = torch.tensor([index for encoding in encodings for index in encoding.type_ids])
    return ids, np.array([*map(len, encodings)]), type_ids


@pytest.mark.parametrize("model_type", ["bert", "albert", "convbert", "xlnet"])
def test_pair_states_match_the_huggingface_model_on_every_backend(tmp_path, encoder, model_type):
    ids, sizes, type_ids = encode_pairs(encoder)
    model = TextEncoder.pretrained(str(write_tiny_encoder(tmp_path, model_type)))
    reference = AutoModel.from_pretrained(tmp_path)
    pairs = zip(ids.split(sizes.tolist()), type_ids.split(sizes.tolist()), strict=True)
    expected = torch.cat([reference(x[None], token_type_ids=y[None])[0][0] for x, y in pairs])
    outputs = [model(ids, sizes, type_ids=type_ids.to(torch.int8))]
    with use_reference_backend():
        outputs.append(model(ids, sizes, type_ids=type_ids))
    if model.uses_packing:
        layout = Layout.from_sizes(sizes)
        attend = CompleteEdges(layout, layout).attend
        outputs.append(model.unpacked(ids, torch.tensor(layout.times), attend, type_ids=type_ids))
    for states in outputs:
        torch.testing.assert_close(states, expected, atol=1e-5, rtol=1e-5)
    assert not model(ids, sizes).equal(outputs[0])


@pytest.mark.parametrize(
    ("model_type", "config_values"),
    [("roberta", {"type_vocab_size": 1}), ("distilbert", {}), ("gpt2", {})],
)
def test_encoder_without_token_types_ignores_type_ids(tmp_path, encoder, model_type, config_values):
    ids, sizes, type_ids = encode_pairs(encoder)
    model = TextEncoder.pretrained(str(write_tiny_encoder(tmp_path, model_type, **config_values)))
    assert model(ids, sizes, type_ids=type_ids).equal(model(ids, sizes))
