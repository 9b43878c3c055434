"""The linear probe and its running standardization, on generated data."""

import copy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import kgmsa
from kgmsa.features.text_encoder import TextEncoder
from kgmsa.models import Wiring
from kgmsa.models.baselines.probe import _REFERENCE_WIDTH, Probe, _RunningStandardizer
from kgmsa.schema import MODALITIES, SEQUENCE_NODES, Record, Task
from kgmsa.testing import check_model, toy_graphs, toy_model, toy_targets
from kgmsa.training import Trainer
from kgmsa.training.objective import Objective
from tests.helpers import CPU_FP32, zero_dropout_rates
from tests.small_models import create_small_model, randomize_zero_head
from tests.training.test_cuda_graph import CountingCapture, train_model
from tests.training.test_padding import BATCH_INDICES, create_padded_batches


def create_training_model():
    return zero_dropout_rates(create_small_model("probe")).train()


@torch.no_grad()
def compute_sample_means(model, dataset, modality):
    """Return the float64 mean features of each sample that has ``modality``, by index."""
    return {
        index: model.sequences.features(modality, Wiring(dataset[index])).double().mean(0).numpy()
        for index in np.flatnonzero(dataset.sizes(SEQUENCE_NODES[modality])).tolist()
    }


def compute_loss(model, dataset):
    return model.loss(model(dataset.batch(range(len(dataset)))), toy_targets(model, dataset))


def get_moments(model):
    return copy.deepcopy(model.standardizers.state_dict())


def test_scores_match_a_linear_layer_on_standardized_means():
    model, dataset, columns = create_training_model(), toy_graphs(), []
    torch.nn.init.constant_(model.head.bias, 0.5)
    for subset in dataset[:5], dataset[5:12]:  # The later samples include outliers.
        compute_loss(model, subset)
    scores = model.eval()(dataset.batch(range(len(dataset)))).scores.detach()

    for modality, width in model.sequences.widths.items():
        means = compute_sample_means(model, dataset, modality)
        training_rows = np.stack([row for index, row in means.items() if index < 12])
        columns.append(np.zeros((len(dataset), width)))
        for index, row in means.items():
            z_scores = (row - training_rows.mean(axis=0)) / training_rows.std(axis=0)
            columns[-1][index] = z_scores.clip(-10, 10) * _REFERENCE_WIDTH / width
    expected = np.hstack(columns) @ model.head.weight.detach().numpy().T + 0.5
    np.testing.assert_allclose(scores, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.parametrize("seed", range(4))
def test_running_moments_match_numpy_for_any_batching(seed, offset):
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=(200, 3)) * [0.1, 1, 30] + offset).astype(np.float32)
    mask, standardizer = rng.random(200) < 0.7, _RunningStandardizer(3)
    for indices in np.split(np.arange(200), np.sort(rng.integers(200, size=12))):
        standardizer.update(torch.from_numpy(x[indices]), torch.from_numpy(mask[indices]))
    rows = x[mask].astype(np.float64)
    assert standardizer.count == mask.sum()
    np.testing.assert_allclose(standardizer.mean, rows.mean(axis=0), atol=1e-5, rtol=1e-6)
    np.testing.assert_allclose(standardizer.variance, rows.var(axis=0), rtol=2e-3)


def test_constant_columns_are_zero_for_any_input():
    standardizer, row = _RunningStandardizer(200), torch.linspace(-50, 50, 200)
    for _ in range(3):
        standardizer.update(row.expand(7, -1), torch.ones(7, dtype=torch.bool))
    assert not standardizer(torch.stack([row, row + 1])).any()


def test_absent_modality_contributes_zero_and_leaves_its_moments_unchanged():
    model, dataset = create_training_model(), toy_graphs()
    text_only = dataset[-1:]
    compute_loss(model, text_only)
    torch.testing.assert_close(
        model.standardizers["audio"].state_dict(), _RunningStandardizer(12).state_dict()
    )
    compute_loss(model, dataset)
    embedding = model(text_only.batch([0])).embedding
    text_width = model.sequences.widths["text"]
    assert embedding[:, :text_width].any() and not embedding[:, text_width:].any()
    for modality in "audio", "vision":
        assert model.standardizers[modality].count == (dataset.sizes(modality) > 0).sum()


def test_only_a_training_loss_updates_the_moments():
    model, dataset = create_training_model(), toy_graphs()
    initial_moments = get_moments(model)
    model(dataset.batch([0, 1]))
    compute_loss(model.eval(), dataset)
    torch.testing.assert_close(get_moments(model), initial_moments, atol=0, rtol=0)


def test_padding_samples_do_not_change_the_moments():
    dataset, labels = toy_graphs(), torch.zeros(1 + len(MODALITIES), BATCH_INDICES.shape[1])
    models = create_training_model(), create_training_model()
    for indices, padded in zip(BATCH_INDICES, create_padded_batches(dataset), strict=True):
        Objective(models[0])(padded, labels)
        Objective(models[1])(dataset.batch(indices), labels)
    assert models[0].standardizers["text"].count == BATCH_INDICES.size
    torch.testing.assert_close(*map(get_moments, models), atol=1e-5, rtol=1e-4)


def test_replayed_steps_match_eager_losses_and_moments():
    model = zero_dropout_rates(toy_model("probe", {"loss": "mse"}))
    replayed, losses, _ = train_model(model, CountingCapture())
    eager, expected_losses, _ = train_model(model, None)
    assert replayed.runner and not eager.runner
    torch.testing.assert_close(losses, expected_losses, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(
        get_moments(replayed.model), get_moments(eager.model), atol=1e-3, rtol=1e-3
    )


def test_first_step_predicts_zero_and_has_the_gradient_of_unstandardized_features():
    model, dataset = zero_dropout_rates(toy_model("probe", {"loss": "mse"})).train(), toy_graphs()
    output, targets = model(dataset.batch(range(len(dataset)))), toy_targets(model, dataset)
    model.loss(output, targets).backward()
    features = torch.cat(
        [x.clamp(-10, 10) * _REFERENCE_WIDTH / x.size(1) for x in output.means.values()], dim=1
    )
    assert not output.scores.any()
    torch.testing.assert_close(
        model.head.weight.grad[0], -2 * targets.label @ features / len(dataset)
    )


class RandomProbe(Probe):
    """Has nonzero weights, without which every comparison of scores would pass."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        randomize_zero_head(self)


def test_probe_with_nonzero_weights_satisfies_contract():
    check_model(RandomProbe, tasks=[Task()])


def test_run_freezes_the_encoder_and_saves_moments_of_the_training_split(
    demo_store, encoder, tmp_path
):
    run = kgmsa.train(demo_store, "probe", tmp_path, epochs=1, **CPU_FP32)
    model = kgmsa.Predictor(run.path, **CPU_FP32).model
    torch.testing.assert_close(
        model.sequences.encoder.state_dict(), TextEncoder.pretrained(str(encoder)).state_dict()
    )
    weights = load_file(run.path / "model.safetensors")
    dataset = kgmsa.Store(demo_store).dataset("train")
    for modality in MODALITIES:
        rows = np.stack([*compute_sample_means(model, dataset, modality).values()])
        prefix = f"standardizers.{modality}"
        assert weights[f"{prefix}.count"] == len(rows)
        np.testing.assert_allclose(weights[f"{prefix}.mean"], rows.mean(axis=0), atol=1e-3)
        np.testing.assert_allclose(weights[f"{prefix}.variance"], rows.var(axis=0), atol=1e-3)


def test_training_fits_imbalanced_class_frequencies():
    # Equal inputs are standardized to zero, so only the bias can fit the labels.
    labels = [0] * 6 + [1] * 3 + [2]
    dataset = toy_graphs([Record(str(i), "good", label=label) for i, label in enumerate(labels)])
    model = toy_model("probe", modalities=["text"], task=Task(("a", "b", "c")))
    model.sequences.requires_grad_(False)
    probabilities = []
    trainer = Trainer(
        zero_dropout_rates(model),
        dataset,
        dataset,
        epochs=10,
        batch_size=1,
        patience=10,
        **CPU_FP32,
    )
    trainer.fit(lambda _: probabilities.append(model.head.bias.detach().softmax(dim=0)))
    np.testing.assert_allclose(probabilities[-1], [0.6, 0.3, 0.1], atol=0.12)
