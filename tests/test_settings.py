import pytest

from kgmsa.errors import ConfigError
from kgmsa.features.video import VideoConfig
from kgmsa.settings import load_user_config, parse_settings, settings


@pytest.mark.parametrize(
    "text, value",
    [("1e-1", 0.1), ("-2.5E3", -2500.0), ("1e", "1e"), ("1e3x", "1e3x"), ("'1e3'", "1e3")],
)
def test_scientific_notation_is_parsed_as_float(text, value):
    assert load_user_config(None, [f"options.rate={text}"], {}) == {"options": {"rate": value}}


@pytest.mark.parametrize("modalities", ["audio,vision", "audio, vision", ["audio", "vision"]])
def test_comma_separated_string_is_parsed_as_list(modalities):
    assert parse_settings(VideoConfig, {"modalities": modalities}).modalities == ("audio", "vision")


def test_unknown_key_within_a_list_of_sections_is_a_config_error():
    @settings
    class Config:
        sections: list[VideoConfig]

    with pytest.raises(ConfigError, match=r"unknown setting 'sections\.0\.typo'"):
        parse_settings(Config, {"sections": [{"typo": 1}]})


def test_invalid_date_is_a_config_error():
    with pytest.raises(ConfigError, match="not valid YAML"):
        load_user_config(None, ["key=2024-13-45"], {})


def test_yaml_1_1_number_forms_remain_strings():
    values = load_user_config(None, ["codes=[1_1, 010, 0x1, 1:30, 1_0.5, 10, 0.5, 1e-3, 0]"], {})
    assert values["codes"] == ["1_1", "010", "0x1", "1:30", "1_0.5", 10, 0.5, 0.001, 0]
