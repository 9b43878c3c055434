"""Reduced model sizes, for tests whose assertions do not depend on width or depth."""

import torch
from torch import nn

from kgmsa.models.baselines.probe import Probe
from kgmsa.presets import load_preset
from kgmsa.settings import merge_settings
from kgmsa.testing import check_model, toy_model

#: Every layer type remains. KD-MSA's sizes differ from each other, so swapping two is an error.
SMALL_MODELS = {
    "mmkt": {"channels": 16, "heads": 2, "scales": 2},
    "kd-msa": {"channels": 16, "heads": 2, "layers": 2, "kan_channels": 6, "fusion_channels": 48},
    "mult": {"channels": 16, "heads": 2, "cross_layers": 2, "self_layers": 1},
    "tfn": {"lstm_channels": 12, "channels": 6, "text_channels": 8, "fusion_channels": 16},
    "misa": {"channels": 16, "lstm_channels": 8},
    "hfm": {"lstm_channels": 12},
    "mfm": {
        "lstm_channels": [10, 6, 8],
        "private_latent_channels": [4, 5, 7],
        "factor_channels": 9,
    },
    "bbfn": {"channels": 16, "heads": 2, "layers": 2},
    "cube-mlp": {"length": 16, "channels": 12, "blocks": [[8, 10], [4, 6]]},
    "almt": {"channels": 16, "heads": 2, "head_channels": 12, "scales": 2},
    "att-bert": {"layers": 2, "heads": 2},
    "lmf": {"lstm_channels": 12, "channels": 6, "text_channels": 8},
    "tcmcl": {"length": 12, "heads": 2, "frame_channels": 8},
}


def get_small_settings(name, settings=None):
    """Return the ``model.*`` settings of the small model ``name``, overridden by ``settings``."""
    return SMALL_MODELS.get(name, {}) | (settings or {})


def randomize_zero_head(model):
    """Give a probe nonzero weights, so that its scores depend on its input."""
    if isinstance(model, Probe):
        nn.init.normal_(model.head.weight, std=0.002, generator=torch.Generator().manual_seed(0))
    return model


def create_small_model(name, settings=None, *arguments, **options):
    settings = get_small_settings(name, settings)
    return randomize_zero_head(toy_model(name, settings, *arguments, **options))


def check_small_model(name, settings=None, **options):
    check_model(name, get_small_settings(name, settings), **options)


def load_small_preset(model, *arguments):
    return merge_settings(load_preset(model, *arguments), {"model": get_small_settings(model)})
