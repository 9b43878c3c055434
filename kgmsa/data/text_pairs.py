"""Encode an utterance with its target and context as a text pair."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenizers import Encoding, Tokenizer

from kgmsa.schema import CONTEXT, SEGMENTS, TARGET, UTTERANCE

#: A special token's id and token type id.
_SpecialToken = tuple[int, int]


@dataclass
class TokenSequence:
    """One sample's tokens, and the text that they cover after the utterance.

    Args:
        rows: For each token: its id, token type id, segment index, and its start and end offset
            in the utterance followed by ``suffix``. A special token has an empty span.
        suffix: A line for the target and one for each retained turn, each after a line break.
            It is empty unless the tokens are a pair.
        turn_starts: The offset of the first retained character in each retained turn. The retained
            turns are the most recent ones.
        is_text_truncated: Whether the utterance or the target was truncated.
        is_context_truncated: Whether any of the context was dropped.
    """

    rows: list[tuple[int, int, int, int, int]] = field(default_factory=list)
    suffix: str = ""
    turn_starts: list[int] = field(default_factory=list)
    is_text_truncated: bool = False
    is_context_truncated: bool = False

    def add_special_tokens(self, tokens: Sequence[_SpecialToken], segment: str) -> None:
        """Append special tokens."""
        self.rows += [(*token, SEGMENTS.index(segment), 0, 0) for token in tokens]

    def add_text(
        self, encoding: Encoding, tokens: slice, type_id: int, segment: str, offset: int
    ) -> None:
        """Append a slice of ``encoding``, with its spans shifted by ``offset``."""
        segment_index = SEGMENTS.index(segment)
        self.rows += [
            (token_id, type_id, segment_index, start + offset, end + offset)
            for token_id, (start, end) in zip(
                encoding.ids[tokens], encoding.offsets[tokens], strict=True
            )
        ]


class PairEncoder:
    """Applies a tokenizer's pair template to an utterance and to its target and context.

    The utterance is the first text, so it has the same positions and token type as when it is
    alone. The template's final token also separates the target and the turns of the second text.

    Args:
        tokenizer: A tokenizer with truncation enabled.
        max_tokens: The maximum length of a pair, including its special tokens.
    """

    def __init__(self, tokenizer: Tokenizer, max_tokens: int) -> None:
        self._tokenizer, self.max_tokens = tokenizer, max_tokens
        self._untruncated = Tokenizer.from_str(tokenizer.to_str())
        self._untruncated.no_truncation()
        # The library truncates only one side of both texts, and has no separator for turns.
        template = self._untruncated.encode("a", "a")
        tokens = list(zip(template.ids, template.type_ids, strict=True))
        first, second = (
            [index for index, value in enumerate(template.sequence_ids) if value == sequence]
            for sequence in (0, 1)
        )
        self._start, self._end = tokens[: first[0]], tokens[second[-1] + 1 :]
        self._middle = tokens[first[-1] + 1 : second[0]]
        self._type_ids = template.type_ids[first[0]], template.type_ids[second[0]]
        self._separator = self._end[:1]
        self._capacity = max_tokens - len(self._start + self._middle + self._end)

    def encode_texts(self, texts: Sequence[str]) -> list[Encoding]:
        """Encode texts without special tokens and without truncation."""
        # A literal "[SEP]" is ordinary text. Pickling does not preserve this flag.
        self._untruncated.encode_special_tokens = True
        return self._untruncated.encode_batch(list(texts), add_special_tokens=False)

    def encode_sample(
        self, utterance: tuple[str, Encoding], lines: Sequence[tuple[str, Encoding]]
    ) -> TokenSequence:
        """Encode one sample; ``lines`` is its target, which may be empty, and then its turns."""
        (text, encoding), (target, target_encoding), *turns = utterance, *lines
        # An utterance and a target that do not fit together are each guaranteed half the capacity.
        target_token_count = min(
            len(target_encoding), max(self._capacity - len(encoding), self._capacity // 2, 0)
        )
        text_token_count = min(len(encoding), self._capacity - target_token_count)
        token_starts = self._select_context(
            [turn for _, turn in turns],
            self._capacity
            - text_token_count
            - target_token_count
            + len(self._separator) * (not target_token_count),
        )
        sequence = TokenSequence(
            is_text_truncated=target_token_count < len(target_encoding),
            is_context_truncated=len(token_starts) < len(turns) or any(token_starts),
        )
        if not target_token_count and not token_starts:
            self._add_single_text(sequence, text)
            return sequence

        sequence.is_text_truncated |= text_token_count < len(encoding)
        sequence.add_special_tokens(self._start, UTTERANCE)
        sequence.add_text(encoding, slice(text_token_count), self._type_ids[0], UTTERANCE, 0)
        sequence.add_special_tokens(self._middle[:1], UTTERANCE)
        sequence.add_special_tokens(self._middle[1:], TARGET if target_token_count else CONTEXT)
        sequence.suffix = f"\n{target}"
        if target_token_count:
            type_id = self._type_ids[1]
            sequence.add_text(
                target_encoding, slice(target_token_count), type_id, TARGET, len(text) + 1
            )
            sequence.add_special_tokens(self._separator if token_starts else self._end, TARGET)
        self._add_turns(sequence, turns[len(turns) - len(token_starts) :], token_starts, len(text))
        return sequence

    def _select_context(self, turns: Sequence[Encoding], capacity: int) -> list[int]:
        """Return the index of the first retained token of each turn that fits in ``capacity``.

        The most recent turns are retained, and each one also requires a separator.
        """
        token_starts: list[int] = []
        for turn in reversed(turns):
            capacity -= len(self._separator)
            if capacity <= 0:
                break
            if len(turn) > capacity:
                # Start at a word boundary, unless the tokenizer sees the remainder as one word.
                word_ids, first = [word or 0 for word in turn.word_ids], len(turn) - capacity
                boundary = bisect_right(word_ids, word_ids[first - 1])
                if boundary < len(turn) or not token_starts:
                    token_starts.append(boundary if boundary < len(turn) else first)
                break
            token_starts.append(0)
            capacity -= len(turn)
        return token_starts[::-1]

    def _add_single_text(self, sequence: TokenSequence, text: str) -> None:
        self._tokenizer.encode_special_tokens = True
        encoding = self._tokenizer.encode(text)
        sequence.add_text(encoding, slice(None), 0, UTTERANCE, 0)
        sequence.is_text_truncated |= bool(encoding.overflowing)

    def _add_turns(
        self,
        sequence: TokenSequence,
        turns: Sequence[tuple[str, Encoding]],
        token_starts: Sequence[int],
        text_length: int,
    ) -> None:
        for number, ((turn, encoding), first) in enumerate(
            zip(turns, token_starts, strict=True), 1
        ):
            start = encoding.offsets[first][0] if first else 0
            offset = text_length + len(sequence.suffix) + 1 - start
            sequence.add_text(encoding, slice(first, None), self._type_ids[1], CONTEXT, offset)
            is_last = number == len(turns)
            sequence.add_special_tokens(self._end if is_last else self._separator, CONTEXT)
            sequence.suffix += f"\n{turn[start:]}"
            sequence.turn_starts.append(start)
