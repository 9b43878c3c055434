import copy
import pickle
import sys
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import kgmsa
from kgmsa.errors import ConfigError
from kgmsa.experiments.search_space import build_search_space
from kgmsa.features.text_encoder import TextEncoder
from kgmsa.runs.config import parse_trainer_settings
from kgmsa.testing import toy_graphs, toy_model, write_tiny_encoder
from kgmsa.training import Callback, Trainer
from kgmsa.training.lora import LoraAdapters
from kgmsa.utils.device import DeviceConfig
from tests.helpers import have_equal_weights, zero_dropout_rates
from tests.training.helpers import BATCHES, create_training_step

LORA = {"encoder.lora_rank": 2}
IDS, SIZES = torch.arange(5, 25), np.array([12, 8])


def create_adapters(text_encoder, **settings):
    return LoraAdapters(text_encoder, parse_trainer_settings(LORA | settings))


def get_trainable_parameters(module):
    return {name: p for name, p in module.named_parameters() if p.requires_grad}


@torch.no_grad()
def randomize_adapters(text_encoder):
    for parameter in get_trainable_parameters(text_encoder).values():
        parameter.normal_(std=0.05)


def snapshot_structure(module):
    requires_grad_by_name = {name: p.requires_grad for name, p in module.named_parameters()}
    return (
        repr(module),
        requires_grad_by_name,
        [vars(child).get("apply_gelu") for child in module.modules()],
    )


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "modernbert", "albert", "gpt2"])
def test_merged_encoder_matches_the_adapted_one_and_has_its_original_structure(
    tmp_path, model_type
):
    text_encoder = TextEncoder.pretrained(str(write_tiny_encoder(tmp_path, model_type)))
    structure, initial_states = snapshot_structure(text_encoder), text_encoder(IDS, SIZES)
    with create_adapters(text_encoder) as adapters:
        assert text_encoder(IDS, SIZES).equal(initial_states)
        assert all(".lora_" in name for name in get_trainable_parameters(text_encoder))
        randomize_adapters(text_encoder)
        adapted_states = text_encoder(IDS, SIZES)
        with adapters.use_merged_weights():
            merged_states = text_encoder(IDS, SIZES)
        assert text_encoder(IDS, SIZES).equal(adapted_states)
    assert (adapted_states - initial_states).abs().max() > 0.01
    torch.testing.assert_close(merged_states, adapted_states, atol=1e-5, rtol=1e-4)
    assert text_encoder(IDS, SIZES).equal(merged_states)
    assert snapshot_structure(text_encoder) == structure
    assert b"peft.tuners" not in pickle.dumps(text_encoder)


def test_only_trainable_target_layers_change(tmp_path):
    text_encoder = TextEncoder.pretrained(str(write_tiny_encoder(tmp_path, num_hidden_layers=2)))
    text_encoder.transformer.encoder.layer[0].requires_grad_(False)
    structure, initial = snapshot_structure(text_encoder), copy.deepcopy(text_encoder.state_dict())
    with create_adapters(text_encoder, encoder={"lora_targets": "query, self.value"}):
        randomize_adapters(text_encoder)
    changed = [name for name, x in text_encoder.state_dict().items() if not x.equal(initial[name])]
    prefix = "transformer.encoder.layer.1.attention.self"
    assert changed == [f"{prefix}.query.weight", f"{prefix}.value.weight"]
    assert snapshot_structure(text_encoder) == structure
    with pytest.raises(ConfigError, match="requires_grad=True"):
        create_adapters(text_encoder.requires_grad_(False)).__enter__()


def test_trainer_optimizes_only_adapters_and_merges_them_even_after_an_exception():
    class OptimizerCheck(Callback):
        def on_epoch_end(self, trainer, row):
            optimizer = trainer.training_step.optimizer
            rates = {
                p: group["initial_lr"] for group in optimizer.param_groups for p in group["params"]
            }
            for name, parameter in trainer.model.sequences.encoder.named_parameters():
                assert (parameter in optimizer.state) == (".lora_" in name)
                assert rates.get(parameter) == (1e-3 if ".lora_" in name else None)

    model, dataset = toy_model("text"), toy_graphs()
    text_encoder = model.sequences.encoder
    structure, initial = snapshot_structure(text_encoder), copy.deepcopy(text_encoder.state_dict())
    trainer = Trainer(model, dataset, dataset, callbacks=[OptimizerCheck()], epochs=1, **LORA)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(lambda row: 1 / 0)
    assert trainer.fit().best_epoch == 1
    torch.testing.assert_close(trainer.best_weights, dict(model.state_dict()), check_device=False)
    assert snapshot_structure(text_encoder)[1] == structure[1] and "lora" not in repr(model)
    for name, weight in text_encoder.state_dict().items():
        is_linear_weight = weight.dim() == 2 and "embeddings" not in name
        assert weight.cpu().equal(initial[name]) != is_linear_weight


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_resumed_run_is_exact_and_predicts_without_peft(
    demo_store, tmp_path, monkeypatch, precision
):
    settings = LORA | {"encoder.lora_dropout": 0.1, "weight_averaging": 0.3, "batch_size": 16}
    device = {"device": "cpu", "precision": precision}
    arguments = {"epochs": 2, "set": settings | {"checkpoint_minutes": 0}, **device}
    uninterrupted = kgmsa.train(demo_store, "text", tmp_path / "uninterrupted", **arguments).path
    with pytest.raises(ZeroDivisionError):
        run = tmp_path / "interrupted"
        kgmsa.train(demo_store, "text", run, on_epoch=lambda x: 1 / (x["epoch"] - 2), **arguments)
    result = kgmsa.train(out=run, resume=True, device="cpu", set=["activation_checkpointing=true"])
    assert have_equal_weights(uninterrupted, run)
    assert not any("lora" in name for name in load_file(run / "model.safetensors"))
    monkeypatch.setitem(sys.modules, "peft", None)
    assert kgmsa.evaluate(run, split="valid", **device).metrics == result.validation


def test_replayed_steps_equal_eager_ones_across_a_temporary_merge():
    initial_model, losses = zero_dropout_rates(toy_model("text")), []
    for capture in None, lambda function: function:
        model = copy.deepcopy(initial_model)
        with create_adapters(model.sequences.encoder) as adapters:
            step, data = create_training_step(model, DeviceConfig.resolve("cpu", "fp32"), capture)
            assert bool(step.runner) == bool(capture)
            first_losses = [*step.train_on_batches(data, BATCHES[:3])]
            addresses = [p.data_ptr() for p in model.parameters()]
            with adapters.use_merged_weights():
                assert "lora" not in repr(model)
            assert [p.data_ptr() for p in model.parameters()] == addresses
            losses.append(torch.stack([*first_losses, *step.train_on_batches(data, BATCHES[3:5])]))
    torch.testing.assert_close(*losses, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (LORA | {"encoder.freeze": True}, "encoder.freeze=true caches"),
        ({"encoder.lora_alpha": 8}, "encoder.lora_alpha requires encoder.lora_rank"),
        ({"encoder.lora_rank": 0}, "encoder.lora_rank"),
        ({"encoder.lora_rank": 10**9}, "encoder.lora_rank"),
        (LORA | {"encoder.lora_dropout": 1}, "encoder.lora_dropout"),
        (LORA | {"encoder.lora_targets": "query,alue"}, "'alue'.*attention.self.value"),
    ],
)
def test_invalid_settings_create_no_run(demo_store, tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        kgmsa.train(demo_store, "text", tmp_path / "run", set=settings)
    assert not (tmp_path / "run").exists()


def test_only_lora_requires_peft(demo_store, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ConfigError, match=r"pip install 'kgmsa\[lora\]'"):
        kgmsa.train(demo_store, "text", tmp_path / "run", set=LORA)
    assert kgmsa.train(demo_store, "text", tmp_path / "run", epochs=1).best_epoch == 1


def test_default_search_range_of_the_encoder_learning_rate_is_scaled():
    options = Mock(user_config={})
    config = replace(parse_trainer_settings(LORA), model={"name": "text"})
    rates = build_search_space(options, config, None)["encoder.learning_rate"]
    assert (rates.low, rates.high) == pytest.approx((1e-4, 2e-3))
