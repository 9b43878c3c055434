"""Rules that apply to a sample in every input format. Each returns an error message or ``None``."""


def find_id_error(sample_id: object) -> str | None:
    """Return an error message unless ``sample_id`` is a printable string."""
    if isinstance(sample_id, str) and sample_id.isprintable():
        return None
    return (
        f"the id {sample_id!r} must be a string without control characters or non-ASCII whitespace"
    )


def find_length_error(subject: str, length: int, limit: int, unit: str) -> str | None:
    """Return an error message that starts with ``subject`` if ``length`` exceeds ``limit``."""
    return f"{subject} has {length:,} {unit}; the limit is {limit:,}" if length > limit else None
