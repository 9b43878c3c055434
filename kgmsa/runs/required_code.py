"""Check that the user code that a run references is allowed and available in this process."""

from collections.abc import Collection
from pathlib import Path

from kgmsa.errors import RunError
from kgmsa.utils import references


def check_required_code(run_path: Path, import_paths: Collection[str], allow_code: bool) -> None:
    """Raise ``RunError`` unless each of ``import_paths`` is bound to an object or importable."""
    for path in import_paths:
        if allow_code:
            references.bind_imported_definition(path)
        references.warn_on_changed_code(path)
    unbound = sorted(path for path in import_paths if not references.is_bound(path))
    if missing := list(filter(references.requires_object, unbound)):
        raise RunError(
            f"{run_path} was trained with {', '.join(missing)}, which is not defined in this "
            "process "
            "(an instance must have the same data as in training); in Python, "
            + references.describe_requirements(missing if allow_code else unbound)
        )
    if unbound and not allow_code:
        raise RunError(
            f"{run_path} requires code from {', '.join(unbound)}, which runs when it is "
            "imported; if you trust it, set allow_code=True (--allow-code)"
        )
