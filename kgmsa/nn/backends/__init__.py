"""The fast paths of the layers, and the switch that disables them.

A layer calls one dispatcher for each operation: ``attention.AttentionDispatcher``,
``linear.compute_linear`` or ``kan.compute_kan``. The dispatcher selects a backend by device, dtype
and size. Private PyTorch APIs are probed at their first use, and have a public fallback.
"""

from kgmsa.nn.backends.selection import is_reference_backend, use_reference_backend

__all__ = ["is_reference_backend", "use_reference_backend"]
