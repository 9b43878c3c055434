"""The text-only baseline."""

from kgmsa.models.baselines.concat import Concat
from kgmsa.schema import TEXT


class Text(Concat):
    """Baseline: text alone, as the mean of its token states and a two-layer head."""

    needs_text = True
    can_use = (TEXT,)
