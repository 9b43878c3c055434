"""Load Hugging Face models without log output, and with one-line errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModel, AutoTokenizer
from transformers.utils import logging

from kgmsa.errors import ConfigError

#: A model config can reference remote code or a downloadable attention kernel. Both are disabled.
NO_REMOTE_CODE: dict[str, Any] = {"trust_remote_code": False}
EAGER_ATTENTION: dict[str, Any] = {"attn_implementation": "eager"}


@contextmanager
def wrap_huggingface_errors(name: str | Path) -> Iterator[None]:
    """Suppress the log output of Transformers, and re-raise load errors as ``ConfigError``."""
    verbosity, had_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        is_missing_directory = str(name).startswith((".", "/", "~")) and not Path(name).is_dir()
        message = (
            "no such directory" if is_missing_directory else str(error).strip().partition("\n")[0]
        )
        raise ConfigError(
            f"cannot load {str(name)!r} as a Hugging Face model or a model directory: {message}"
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bar:
            logging.enable_progress_bar()


def load_pretrained_model(name: str | Path, **options: Any) -> Any:
    """Load a pretrained model in float32, rejecting a checkpoint with missing weights."""
    # A missing pooler is initialized from the global RNG.
    with wrap_huggingface_errors(name), torch.random.fork_rng(devices=[]):
        network, loading_info = AutoModel.from_pretrained(
            name,
            dtype="float32",
            output_loading_info=True,
            **NO_REMOTE_CODE,
            **EAGER_ATTENTION,
            **options,
        )
    if missing_keys := sorted(
        key for key in loading_info["missing_keys"] if not key.startswith("pooler.")
    ):
        raise ConfigError(
            f"{name} lacks {len(missing_keys)} of its weights, such as {missing_keys[0]}"
        )
    return network


def resolve_model_name(name: str) -> str:
    """Return the absolute path of a model directory, or a Hub name unchanged."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def load_tokenizer(encoder: str, max_tokens: int) -> Tokenizer:
    """Load the tokenizer of ``encoder``, truncating at ``max_tokens`` or the encoder's limit."""
    with wrap_huggingface_errors(encoder):
        config = AutoConfig.from_pretrained(encoder, **NO_REMOTE_CODE)
        tokenizer = getattr(
            AutoTokenizer.from_pretrained(encoder, **NO_REMOTE_CODE), "backend_tokenizer", None
        )
    if tokenizer is None:
        raise ConfigError(f"{encoder} has no fast tokenizer, which is required for word offsets")
    # Without tokenizer files, Transformers creates a tokenizer with only the special tokens.
    if (
        not len(tokenizer.get_added_tokens_decoder())
        < tokenizer.get_vocab_size()
        <= getattr(config, "vocab_size", 0)
    ):
        raise ConfigError(
            f"{encoder} has no tokenizer that matches its vocab_size; "
            "save the tokenizer in the model directory"
        )
    tokenizer.no_padding()
    tokenizer.enable_truncation(clamp_token_count(max_tokens, config))
    return tokenizer


def clamp_token_count(token_count: int, config: Any) -> int:
    """Clamp ``token_count`` to the maximum sequence length of the encoder with ``config``."""
    # XLNet reports -1 for "no limit". RoBERTa-like models reserve two positions for padding.
    position_count = getattr(config, "max_position_embeddings", None) or -1
    return token_count if position_count < 0 else min(token_count, position_count - 2)
