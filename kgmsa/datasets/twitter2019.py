"""The multimodal sarcasm corpus of Cai, Cai and Wan (ACL 2019)."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import ClassVar

from kgmsa.datasets.raw_files import build_format_error
from kgmsa.datasets.tweet_files import TWITTER2019, format_tweet_id, read_literal_rows
from kgmsa.datasets.tweet_reader import TweetReader
from kgmsa.datasets.tweet_vision import TweetVisionLoader
from kgmsa.errors import DataError
from kgmsa.schema import Record

#: The authors exclude every tweet that contains one of these as a whole word.
EXCLUDED_WORDS = frozenset(
    {"sarcasm", "sarcastic", "irony", "ironic", "joke", "jokes", "humor", "humour"}
    | {"exgag", "reposting", "<url>"}
)
_VALID_LABELS = ([0], [1], [0, 0], [0, 1], [1, 0], [1, 1])


class Twitter2019(TweetReader):
    """Sarcasm in English tweets with images (Cai et al., 2019); fetched on first use."""

    source = TWITTER2019
    split_files: ClassVar[Mapping[str, str]] = {
        "train": "text/train.txt",
        "valid": "text/valid2.txt",
        "test": "text/test2.txt",
    }

    def parse_split(self, path: Path, split: str) -> Iterator[Record]:
        """Yield the records of ``path``, a file with one Python list per line."""
        for location, row in read_literal_rows(path):
            match row:
                # Of two labels, the first comes from hashtags and the second from annotators.
                case [str() | int() as tweet_id, str() as text, *labels] if labels in _VALID_LABELS:
                    yield Record(format_tweet_id(tweet_id), text, split, int(labels[-1]))
                case _:
                    raise build_format_error(
                        path, location, "[id, text, one or two labels of 0 or 1]", row
                    )

    def filter_tweets(self, tweets: list[Record], notes: list[str]) -> list[Record]:
        """Drop the tweets that contain one of ``EXCLUDED_WORDS``."""
        filtered_tweets = [
            tweet for tweet in tweets if EXCLUDED_WORDS.isdisjoint(tweet.text.lower().split())
        ]
        rule = "that contain a URL or a label-leaking word such as 'sarcasm'"
        if not filtered_tweets:
            raise DataError(f"no tweets remain after dropping those {rule}")
        if dropped_count := len(tweets) - len(filtered_tweets):
            notes.append(
                f"dropped {dropped_count:,} of {len(tweets):,} tweets {rule}, per the paper"
            )
        return filtered_tweets

    def create_vision_loader(self, raw: Path) -> TweetVisionLoader:
        """Return a vision loader that searches ``raw``."""
        options = self.options
        return TweetVisionLoader(options.vision, [raw], options.image_folder, options.mirror)
