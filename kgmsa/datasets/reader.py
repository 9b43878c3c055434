"""The interface of a corpus reader."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from kgmsa.schema import Corpus, Language
from kgmsa.settings import NoSettings


class Reader(ABC):
    """Base class of corpus readers, which convert raw files to records.

    ``kgmsa list`` prints the first line of a subclass's docstring.

    Args:
        options: An instance of :attr:`Options`, built from the ``reader.*`` settings.
            If ``None``, the default options are used.
    """

    #: The dataclass of the ``reader.*`` settings. Set ``compare=False`` on a field that does not
    #: affect the records, so that a store created with another value of it is reused.
    Options: ClassVar[type] = NoSettings
    language: ClassVar[Language] = "en"
    #: Default preprocessing settings for this corpus. User settings take precedence.
    defaults: ClassVar[Mapping[str, Any]] = {}
    #: The published train, valid and test sizes. Other sizes are reported.
    standard_sizes: ClassVar[tuple[int, int, int] | None] = None

    def __init__(self, options: Any = None) -> None:
        self.options = options or self.Options()

    @abstractmethod
    def read(self, raw: Path) -> Corpus:
        """Read the corpus.

        Args:
            raw: The path of the corpus's file or directory.

        Returns:
            The corpus: its task, records, input files and notes.

        Raises:
            DataError: If ``raw`` does not contain a valid corpus.
        """
