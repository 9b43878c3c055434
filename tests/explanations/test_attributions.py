"""The attributions, knowledge edges, attention and KAN curves that an explanation displays."""

import numpy as np
import pytest
import torch
from torch import nn

import kgmsa
from kgmsa.errors import ConfigError
from kgmsa.explanations import Sample, kan_curves, pykan_excerpt, word_attributions
from kgmsa.explanations.attention import trace_attention
from kgmsa.explanations.knowledge import get_knowledge_edges
from kgmsa.explanations.sample import record_inputs
from kgmsa.nn import KANLinear
from kgmsa.schema import Record
from tests.helpers import CPU_FP32

FRAMES = np.random.default_rng(0).normal(size=(9, 12))


def create_sample(predictor, text, **fields):
    return Sample(predictor, predictor.graphs_of([Record("1", text, **fields)]))


def test_attribution_equals_change_after_word_deletion(predictor):
    words = word_attributions(create_sample(predictor, "believe me &amp;lt; awful", audio=FRAMES))
    assert list(words["word"]) == ["believe me", "lt", "awful"]
    np.testing.assert_allclose(words["lexicon"], [0.3, np.nan, -0.9])
    texts = ["believe me &amp;lt; awful", "&amp;lt; awful", "believe me &amp;lt;"]
    records = [Record(text, text, audio=FRAMES) for text in texts]
    predictions = predictor(records).table["prediction"]
    np.testing.assert_allclose(
        words["attribution"][[0, 2]], predictions[0] - predictions[1:], atol=1e-5
    )


def test_long_text_is_attributed_in_groups_up_to_token_limit(predictor):
    words = word_attributions(create_sample(predictor, "the film was good " * 2000))
    attributed = words.dropna(subset="attribution")
    assert (
        len(words) == 8000
        and len(attributed) == predictor.run.builder.tokenizer.truncation["max_length"] - 2
    )
    assert 1 < attributed["group"].nunique() <= 64


def test_won_column_is_fraction_of_channels_with_maximum_message(predictor):
    sample = create_sample(predictor, "awful dull good film")
    edges = get_knowledge_edges(sample)
    np.testing.assert_allclose(edges.groupby(["target_type", "target"])["won"].sum(), 1, atol=1e-5)
    with record_inputs(predictor.model.knowledge.layer) as calls:
        sample.run()
    incoming_edges = edges[edges["target_name"] == "negative"]
    assert {"awful", "dull"} <= set(incoming_edges["source_name"])
    messages = calls[0][0].numpy()[incoming_edges["source"]] * incoming_edges[["weight"]].to_numpy()
    counts = np.bincount(messages.argmax(axis=0), minlength=len(incoming_edges))
    np.testing.assert_allclose(incoming_edges["won"], counts / messages.shape[1], atol=1e-6)


def test_attention_is_traced_through_the_summary_tokens(train_run):
    predictor = kgmsa.Predictor(train_run(set=["edges.window=0"]), **CPU_FP32)
    sample = create_sample(predictor, "good", audio=np.tile(FRAMES[:8], (2, 1)))
    assert list(trace_attention(sample)) == ["audio"]

    # Connect the text only to the summary token at index 2, which covers frames 4 and 5.
    edges = sample.batch["audio_summary", "attended_by", "text_summary"]
    edges.edge_index = torch.stack([torch.full([8], 2), torch.arange(8)])
    attention = trace_attention(sample)["audio"]["attention"]
    assert list(np.flatnonzero(attention)) == [4, 5] and attention.sum() == pytest.approx(1)


def test_kan_curves_sum_to_layer_output():
    layer = KANLinear(3, 2, noise_scale=5)
    curves = kan_curves(nn.Sequential(layer), count=6).pivot_table("y", "x", "output", "sum")
    expected = layer(torch.tensor(curves.index, dtype=torch.float32)[:, None].expand(-1, 3))
    np.testing.assert_allclose(curves, expected.detach(), atol=1e-5)
    assert kan_curves(nn.Linear(2, 2)) is None


@pytest.mark.filterwarnings("ignore")
def test_pykan_plots_and_fits_an_excerpt(kd_msa_run, demo_store, tmp_path, monkeypatch):
    pytest.importorskip("kan")
    monkeypatch.chdir(tmp_path)
    predictor, layer_name = kgmsa.Predictor(kd_msa_run, **CPU_FP32), "decoders.audio.1.2"
    dataset = predictor.graphs_in(kgmsa.Store(demo_store), "valid")
    model, channels = pykan_excerpt(predictor, dataset, layer_name, inputs=2)

    curves = kan_curves(predictor.model, count=2).query("layer == @layer_name")
    assert channels == list(curves["input"].unique())
    model.plot(folder="figures")
    assert len(list(tmp_path.glob("figures/*.png"))) == 2
    model.auto_symbolic(lib=["x", "x^2"], verbose=0)
    assert model.symbolic_formula()[0][0].free_symbols

    model, _ = pykan_excerpt(predictor, dataset, layer_name, inputs=2)
    total = curves.groupby("x")["y"].sum()
    x = torch.tensor(total.index, dtype=torch.float32)[:, None].expand(-1, 2)
    np.testing.assert_allclose(model(x).detach()[:, 0], total, atol=1e-5)
    with pytest.raises(ConfigError, match=layer_name):
        pykan_excerpt(predictor, dataset, "decoder")
