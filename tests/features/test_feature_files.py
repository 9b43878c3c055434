import numpy as np
import pytest

from kgmsa.errors import DataError
from kgmsa.features.feature_files import OpenFaceExtractor

VALUES = {"x_0": 1, "y_0": 2, "X_0": 3, "Y_0": 4, "Z_0": 5, "AU12_r": 6}


def write_openface(path, names):
    values = ", ".join(str(VALUES[name]) for name in names)
    path.write_text(f"frame, success, {', '.join(names)}\n1, 1, {values}\n")
    return path


@pytest.mark.parametrize(
    "names", [[*VALUES], ["x_0", "y_0"], ["X_0", "Y_0", "Z_0"], ["AU12_r"]], ids=" ".join
)
def test_recipe_selects_the_same_columns_from_default_output(tmp_path, names):
    training_file = write_openface(tmp_path / "train.csv", names)
    (extractor := OpenFaceExtractor()).prepare([training_file])
    default_output = write_openface(tmp_path / "new.csv", [*VALUES][::-1])
    expected = [[VALUES[name] for name in names]]
    assert extractor.read(training_file).tolist() == expected
    assert (
        OpenFaceExtractor(extractor.recipe["face_columns"]).read(default_output).tolist()
        == expected
    )


def test_recipe_names_stay_lower_case_without_a_collision(tmp_path):
    (extractor := OpenFaceExtractor()).prepare(
        [write_openface(tmp_path / "a.csv", ["X_0", "Z_0", "AU12_r"])]
    )
    assert extractor.recipe["face_columns"] == ["x_0", "z_0", "au12_r"]


def test_identical_column_names_are_rejected(tmp_path):
    with pytest.raises(DataError, match="more than one column named x_0"):
        OpenFaceExtractor().read(write_openface(tmp_path / "a.csv", ["x_0", "x_0"]))


@pytest.mark.parametrize("cells", ["0.5;inf", "0,5;inf", "0.5;"])
def test_non_finite_cells_become_nan(tmp_path, cells):
    (path := tmp_path / "a.csv").write_text(f"frame;success;a;b\n1;1;{cells}\n")
    np.testing.assert_equal(OpenFaceExtractor(["a", "b"]).read(path), [[0.5, np.nan]])


def test_timestamps_replace_constant_frame_numbers(tmp_path):
    rows = "".join(f"0,{index / 25},1,{index}\n" for index in range(6))
    (path := tmp_path / "a.csv").write_text(f"frame,timestamp,success,a\n{rows}")
    assert OpenFaceExtractor(["a"]).read(path).tolist() == [[1], [4]]
