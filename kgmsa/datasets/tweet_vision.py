"""The vision modality of the sarcasm corpora: images or attribute words, never a mixture."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from kgmsa.datasets.raw_files import IMAGE_SUFFIXES, format_list, index_files_by_stem
from kgmsa.datasets.tweet_files import ATTRIBUTE_FILE, TWITTER2019, read_attributes
from kgmsa.errors import ConfigError, DataError
from kgmsa.schema import Record

VisionMode = Literal["auto", "images", "attributes", "none"]

IMAGE_DIRECTORY = "dataset_image"
_TEXT_ONLY_HINT = "or use only text: --set reader.vision=none"


@dataclass(frozen=True)
class TweetVisionLoader:
    """Attaches either images or attribute words to tweets.

    Args:
        mode: ``auto`` uses images only if every tweet has one. Tweet ids correlate with the
            label, so in a partial download the presence of an image leaks the label.
        directories: The search path. The attribute file is downloaded to the first directory.
        image_directory: The directory of the images, instead of ``dataset_image``.
        mirror: An alternative base URL of Twitter2019's repository.
    """

    mode: VisionMode
    directories: Sequence[Path]
    image_directory: str | None = None
    mirror: str | None = None

    def attach(self, tweets: list[Record], notes: list[str]) -> tuple[list[Record], list[Path]]:
        """Return ``tweets`` with the vision modality, and the input files used."""
        if self.image_directory is not None and self.mode in ("none", "attributes"):
            raise ConfigError(f"reader.image_folder does not apply to reader.vision={self.mode}")
        if self.mode == "none":
            notes.append("vision: none, as set by reader.vision")
            return tweets, []
        if self.mode == "attributes":
            return self._attach_attributes(tweets, "as set by reader.vision", notes)
        images = index_files_by_stem(self._get_image_directories(), IMAGE_SUFFIXES)
        image_count = sum(tweet.id in images for tweet in tweets)
        coverage = f"{image_count:,} of {len(tweets):,} tweets have an image"
        if self.mode == "images" or image_count == len(tweets):
            return self._attach_images(tweets, images, coverage, notes)
        reason = f"because {coverage} in {self._describe_image_location(images)}"
        if image_count:
            reason += ", and a partial set of images leaks the label"
        return self._attach_attributes(tweets, reason, notes)

    def _get_image_directories(self) -> list[Path]:
        if self.image_directory is None:
            return [directory / IMAGE_DIRECTORY for directory in self.directories]
        directory = Path(self.image_directory).expanduser()
        if not directory.is_dir():
            raise DataError(f"reader.image_folder={directory} is not a directory")
        return [directory]

    def _describe_image_location(self, images: dict[str, Path]) -> str:
        parents = sorted({str(image.parent) for image in images.values()})
        return format_list(parents) or str(self._get_image_directories()[0])

    def _attach_images(
        self, tweets: list[Record], images: dict[str, Path], coverage: str, notes: list[str]
    ) -> tuple[list[Record], list[Path]]:
        image_paths = [images[tweet.id] for tweet in tweets if tweet.id in images]
        location = self._describe_image_location(images)
        if not image_paths:
            raise DataError(
                f"found no <tweet id>.jpg file in {location}; extract the image archives linked "
                "from Twitter2019's repository into it, or use --set reader.vision=attributes"
            )
        notes.append(f"vision: images, as {coverage} in {location}")
        return [replace(tweet, image=images.get(tweet.id)) for tweet in tweets], image_paths

    def _attach_attributes(
        self, tweets: list[Record], reason: str, notes: list[str]
    ) -> tuple[list[Record], list[Path]]:
        try:
            path = TWITTER2019.find_or_download(
                ATTRIBUTE_FILE, self.directories, self.mirror, notes
            )
        except DataError as error:
            raise DataError(f"{error}, {_TEXT_ONLY_HINT}") from error
        words_by_id = read_attributes(path)
        missing_ids = [tweet.id for tweet in tweets if not words_by_id.get(tweet.id)]
        if len(missing_ids) == len(tweets):
            raise DataError(f"{path} matches no tweet id; replace it, {_TEXT_ONLY_HINT}")
        notes.append(f"vision: attribute words, {reason}")
        if missing_ids:
            notes.append(
                f"tweets without attribute words: {len(missing_ids):,} ({format_list(missing_ids)})"
            )
        records = [replace(tweet, attributes=words_by_id.get(tweet.id, ())) for tweet in tweets]
        return records, [path]
