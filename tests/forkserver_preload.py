"""The imports of the fork server. See ``tests/forkserver.py``."""

import gc
from importlib import import_module

gc.set_threshold(100_000, 50, 100)  # as in the CLI
# Tests assert that modules are absent from a child, so preload only what training imports.
for name in "kgmsa.pipeline.training", "transformers.models.bert.modeling_bert":
    import_module(name)
gc.freeze()  # a collection in a child would copy the pages of every imported object
