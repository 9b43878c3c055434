"""Tokenize a shell script into simple commands."""

import re
import shlex
from itertools import dropwhile, groupby

_OPERATOR = re.compile(r"[;&|<>()]+")
_COMMAND_PREFIX = re.compile(r"\$|do|then|time|\w+=.*")


def parse_commands(script):
    """Yield the tokens of each simple command."""
    for line in script.replace("\\\n", " ").splitlines():
        tokens = shlex.shlex(line, posix=True, punctuation_chars=True)
        tokens.whitespace_split = True
        for is_operator, group in groupby(tokens, lambda token: bool(_OPERATOR.fullmatch(token))):
            if not is_operator and (command := list(dropwhile(_COMMAND_PREFIX.fullmatch, group))):
                yield command
