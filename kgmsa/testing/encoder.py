"""A text encoder that needs no download."""

import string
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModel, BertTokenizer, PreTrainedModel

from kgmsa.datasets.demo import get_vocabulary
from kgmsa.errors import ConfigError
from kgmsa.features.pretrained import EAGER_ATTENTION, wrap_huggingface_errors

_TINY_CONFIG = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}


def write_tiny_encoder(folder: str | Path, model_type: str = "bert", **sizes: int) -> Path:
    """Write a small text encoder with random weights.

    Its vocabulary holds the words of the ``demo`` corpus; other words are split into characters.

    Args:
        folder: The output directory.
        model_type: A Hugging Face model type.
        **sizes: Config values that override the defaults, such as ``hidden_size``.

    Returns:
        The output directory, for use as ``--encoder``.
    """
    characters = string.ascii_lowercase + string.digits + string.punctuation
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters, *get_vocabulary()]
    tokens += [f"##{character}" for character in characters]
    token_ids = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
    config_values = {"vocab_size": len(token_ids), "pad_token_id": 0, **_TINY_CONFIG, **sizes}
    with wrap_huggingface_errors(folder), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        _build_model(model_type, config_values).save_pretrained(folder)
        BertTokenizer(vocab=token_ids).save_pretrained(folder)
    return Path(folder)


def _build_model(model_type: str, config_values: dict[str, int]) -> PreTrainedModel:
    context = f"cannot build a tiny encoder with model_type={model_type!r}"
    try:
        config_values = _derive_sizes(model_type, config_values) | config_values
        config = AutoConfig.for_model(model_type, **config_values)
        return AutoModel.from_config(config, **EAGER_ATTENTION)
    except (ValueError, NotImplementedError) as error:  # an unknown type, or an unsupported size
        raise ConfigError(f"{context}: {error}") from error
    except Exception as error:
        error.add_note(context)
        raise


def _derive_sizes(model_type: str, config_values: dict[str, int]) -> dict[str, int]:
    """Return the config values of ``model_type`` that depend on ``config_values``."""
    hidden_size, head_count = config_values["hidden_size"], config_values["num_attention_heads"]
    derived_sizes = {
        "num_key_value_heads": head_count,
        "head_dim": hidden_size // head_count,
        "d_head": hidden_size // head_count,
        "d_inner": config_values["intermediate_size"],
    }
    if model_type == "squeezebert":  # It has no projection after its embeddings.
        derived_sizes["embedding_size"] = hidden_size
    defaults = AutoConfig.for_model(model_type).to_dict()
    return {key: size for key, size in derived_sizes.items() if key in defaults}
