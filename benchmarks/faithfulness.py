"""Compare deleting an explanation's top-ranked words with deleting as many random words.

    python benchmarks/faithfulness.py RUN [--samples 100] [--words 1 3 5] [--gradients]

Prints the change in the predicted class's probability (or the regression score) on validation
samples. With --gradients, it also ranks the words by integrated gradients, for comparison.
"""

import argparse

import numpy as np
import pandas as pd
import torch

import kgmsa
from kgmsa.explanations import Sample, word_attributions
from kgmsa.models.wiring import to_device
from kgmsa.schema import TOKEN, TOKEN_TO_WORD

INTEGRATION_STEPS = 16


def integrated_gradients(sample, predicted_class):
    """Scale the word tokens' embeddings from 0 to 1, with all integration steps in one batch."""
    model, device = sample.predictor.model, sample.predictor.device_config.device
    tokens, words = sample.batch[TOKEN_TO_WORD].edge_index
    length, encoder = sample.batch[TOKEN].num_nodes, model.sequences.encoder
    scales = torch.ones(INTEGRATION_STEPS, length, device=device)
    midpoints = (torch.arange(INTEGRATION_STEPS, device=device) + 0.5) / INTEGRATION_STEPS
    scales[:, tokens] = midpoints[:, None]
    token_factors = scales.requires_grad_().view(-1, 1)
    blocks = encoder.build_blocks(np.full(INTEGRATION_STEPS, length))
    factors = (token_factors[torch.from_numpy(block.token_indices)] for block in blocks)
    embedding = encoder.transformer.get_input_embeddings()
    with embedding.register_forward_hook(lambda _, ids, vectors: vectors * next(factors)):
        scores = model(to_device(sample.graphs.batch([0] * INTEGRATION_STEPS), device)).scores
    other_classes = [index for index in range(scores.size(1)) if index != predicted_class]
    other_logits = scores[:, other_classes].logsumexp(dim=1) if other_classes else 0
    log_odds = scores[:, predicted_class] - other_logits
    (gradient,) = torch.autograd.grad(log_odds.sum(), scales)
    word_totals = torch.zeros(len(sample.words), device=device)
    return word_totals.index_add(0, words, gradient.mean(dim=0)[tokens]).cpu().numpy()


def measure_deletions(sample, args, rng):
    """Return one row for each deletion: the ranking method, the word count and the change."""
    calibration = sample.predictor.calibration
    is_regression = sample.predictor.run.task.is_regression
    baseline_scores = sample.predictor.infer(sample.graphs).scores
    predicted_class = 0 if is_regression else int(calibration.predict_labels(baseline_scores)[0])
    attributions = {"occlusion": word_attributions(sample)["attribution"].to_numpy()}
    if args.gradients:
        attributions["gradients"] = integrated_gradients(sample, predicted_class)
    # In regression, the important words are those that increase the score's magnitude.
    sign = np.sign(baseline_scores[0, 0]) if is_regression else 1
    orders = [(name, np.argsort(-sign * values)) for name, values in attributions.items()]
    orders += [("random", rng.permutation(len(sample.words))) for _ in range(args.draws)]

    trials = [(name, count, order[:count]) for name, order in orders for count in args.words]
    scores = np.concatenate([baseline_scores, sample.scores_without(words for *_, words in trials)])
    outputs = scores if is_regression else calibration.predict_probabilities(scores)
    before, *after = outputs[:, predicted_class]
    return [
        {"ranking": name, "words": count, "change": abs(value - before)}
        for (name, count, _), value in zip(trials, after, strict=True)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--data", help="a store; by default the one that the run was trained on")
    parser.add_argument("--samples", type=int, default=100)
    parser.add_argument("--words", type=int, nargs="+", default=[1, 3, 5])
    parser.add_argument("--draws", type=int, default=5, help="random rankings per sample")
    parser.add_argument("--gradients", action="store_true")
    args = parser.parse_args()

    predictor = kgmsa.Predictor(args.run, precision="fp32")
    predictor.model.requires_grad_(False)
    store = kgmsa.Store(args.data) if args.data else predictor.run.open_training_store()
    dataset, rng = predictor.graphs_in(store, "valid"), np.random.default_rng(0)
    eligible_indices = np.flatnonzero(dataset.sizes("word") > max(args.words))
    sample_indices = rng.permutation(eligible_indices)[: args.samples].tolist()
    rows = [
        row
        for i in sample_indices
        for row in measure_deletions(Sample(predictor, dataset, i), args, rng)
    ]

    changes = pd.DataFrame(rows).pivot_table("change", "words", "ranking")
    ratios = changes.drop(columns="random").div(changes["random"], axis=0).add_suffix(" / random")
    print(f"{len(sample_indices)} of the {len(eligible_indices):,} eligible validation samples")
    print(changes.join(ratios).round(3).to_string())


if __name__ == "__main__":
    main()
