"""Knowledge-graph multimodal sentiment and sarcasm analysis on PyTorch Geometric."""

import gc
from collections.abc import Iterable
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kgmsa.data import Store as Store
    from kgmsa.errors import KgmsaError as KgmsaError
    from kgmsa.pipeline.ensembling import ensemble as ensemble
    from kgmsa.pipeline.evaluation import evaluate as evaluate
    from kgmsa.pipeline.experiments import ablate as ablate
    from kgmsa.pipeline.experiments import compare as compare
    from kgmsa.pipeline.experiments import tune as tune
    from kgmsa.pipeline.explanation import explain as explain
    from kgmsa.pipeline.exporting import export as export
    from kgmsa.pipeline.inspection import info as info
    from kgmsa.pipeline.inspection import list_catalogue as list  # noqa: F401
    from kgmsa.pipeline.prediction import predict as predict
    from kgmsa.pipeline.preprocessing import preprocess as preprocess
    from kgmsa.pipeline.serving import serve as serve
    from kgmsa.pipeline.sharing import push as push
    from kgmsa.pipeline.training import train as train
    from kgmsa.runs.predictor import Predictor as Predictor
    from kgmsa.schema import Record as Record
    from kgmsa.utils.references import register as register

__version__ = "0.9.0"

# Imported on first use, so that `import kgmsa` and `kgmsa --help` load no torch.
_LAZY_IMPORTS = {
    "preprocess": "kgmsa.pipeline.preprocessing:preprocess",
    "train": "kgmsa.pipeline.training:train",
    "evaluate": "kgmsa.pipeline.evaluation:evaluate",
    "predict": "kgmsa.pipeline.prediction:predict",
    "explain": "kgmsa.pipeline.explanation:explain",
    "export": "kgmsa.pipeline.exporting:export",
    "serve": "kgmsa.pipeline.serving:serve",
    "ensemble": "kgmsa.pipeline.ensembling:ensemble",
    "push": "kgmsa.pipeline.sharing:push",
    "compare": "kgmsa.pipeline.experiments:compare",
    "ablate": "kgmsa.pipeline.experiments:ablate",
    "tune": "kgmsa.pipeline.experiments:tune",
    "list": "kgmsa.pipeline.inspection:list_catalogue",
    "info": "kgmsa.pipeline.inspection:info",
    "register": "kgmsa.utils.references:register",
    "Predictor": "kgmsa.runs.predictor:Predictor",
    "Record": "kgmsa.schema:Record",
    "Store": "kgmsa.data:Store",
    "KgmsaError": "kgmsa.errors:KgmsaError",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'kgmsa' has no attribute {name!r}")
    # Imports allocate many long-lived objects, which the garbage collector would rescan repeatedly.
    gc_was_enabled = gc.isenabled()
    gc.disable()
    try:
        return resolve_name(_LAZY_IMPORTS[name])
    finally:
        if gc_was_enabled:
            gc.enable()


def __dir__() -> Iterable[str]:
    return [*_LAZY_IMPORTS, "__version__"]
