import pytest

from kgmsa.errors import ConfigError, DataError

FILTERED_IDS = ("11", "12", "21", "31")


@pytest.fixture
def corpus_directory(write_corpus):
    return write_corpus("twitter2019")


def add_images(directory, ids, suffix=".jpg"):
    directory.mkdir(parents=True, exist_ok=True)
    images = [directory / f"{tweet_id}{suffix}" for tweet_id in ids]
    for image in images:
        image.write_bytes(b"pixels")
    return images


@pytest.mark.parametrize(
    ("directory", "suffix"), [("dataset_image", ".jpg"), ("dataset_image/part1", ".JPG")]
)
def test_auto_uses_images_if_every_filtered_tweet_has_one(
    read_corpus, corpus_directory, directory, suffix
):
    images = add_images(corpus_directory / directory, FILTERED_IDS, suffix)
    add_images(corpus_directory / directory, ["13"])
    corpus = read_corpus("twitter2019", corpus_directory)
    assert [row.image for row in corpus.records] == corpus.files[3:] == images
    assert not any(row.attributes for row in corpus.records)
    assert "images, as 4 of 4 tweets" in corpus.notes[-1]


def test_auto_ignores_incomplete_image_directory(read_corpus, corpus_directory):
    add_images(corpus_directory / "dataset_image", FILTERED_IDS[:3])
    corpus = read_corpus("twitter2019", corpus_directory)
    assert [row.attributes for row in corpus.records] == [
        ("sky", f"thing{tweet_id}") for tweet_id in FILTERED_IDS
    ]
    assert not any(row.image for row in corpus.records)
    assert corpus.files[3:] == [corpus_directory / "extract/extract_all"]
    assert "attribute words, because 3 of 4 tweets" in corpus.notes[-1]


def test_images_mode_does_not_fall_back_to_attributes(read_corpus, corpus_directory, tmp_path):
    [image] = add_images(tmp_path / "images", ["12"])
    corpus = read_corpus(
        "twitter2019", corpus_directory, vision="images", image_folder=str(image.parent)
    )
    assert [row.image for row in corpus.records] == [None, image, None, None]
    assert not any(row.attributes for row in corpus.records)
    assert "1 of 4 tweets" in corpus.notes[-1]


def test_attributes_mode_ignores_images(read_corpus, corpus_directory):
    add_images(corpus_directory / "dataset_image", FILTERED_IDS)
    corpus = read_corpus("twitter2019", corpus_directory, vision="attributes")
    assert all(row.attributes and not row.image for row in corpus.records)


def test_mmsd2_uses_the_images_of_a_sibling_twitter2019(
    read_corpus, write_corpus, corpus_directory
):
    images = add_images(corpus_directory / "dataset_image", ["11", 2**53 + 1, "21", "31"])
    assert [row.image for row in read_corpus("mmsd2", write_corpus("mmsd2")).records] == images


def test_invalid_image_options_raise(read_corpus, corpus_directory):
    with pytest.raises(DataError, match=r"found no <tweet id>\.jpg file in .*dataset_image"):
        read_corpus("twitter2019", corpus_directory, vision="images")
    with pytest.raises(DataError, match="typo is not a directory"):
        read_corpus("twitter2019", corpus_directory, image_folder=str(corpus_directory / "typo"))
    with pytest.raises(ConfigError, match="image_folder does not apply"):
        read_corpus(
            "twitter2019", corpus_directory, vision="none", image_folder=str(corpus_directory)
        )


def test_vision_none_does_not_require_attribute_file(read_corpus, corpus_directory, server):
    (corpus_directory / "extract/extract_all").unlink()
    server.responses.clear()
    with pytest.raises(DataError, match=r"extract_all .*404.*--set reader\.vision=none"):
        read_corpus("twitter2019", corpus_directory)
    corpus = read_corpus("twitter2019", corpus_directory, vision="none")
    assert [(row.image, row.attributes) for row in corpus.records] == [(None, ())] * 4
    assert server.requests == ["extract/extract_all"]


def test_tweets_without_attribute_words_are_reported(read_corpus, corpus_directory):
    (corpus_directory / "extract/extract_all").write_text("['11', 'sky']\n['12']\n")
    assert (
        read_corpus("twitter2019", corpus_directory).notes[-1]
        == "tweets without attribute words: 3 (12, 21, 31)"
    )
    (corpus_directory / "extract/extract_all").write_text("['99', 'sky']\n")
    with pytest.raises(DataError, match="matches no tweet id"):
        read_corpus("twitter2019", corpus_directory)
