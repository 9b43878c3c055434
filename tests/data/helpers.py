import torch


def assert_equal_graphs(actual, expected):
    assert type(actual) is type(expected)
    actual, expected = actual.to_dict(), expected.to_dict()
    assert actual.keys() == expected.keys()
    for key, attributes in expected.items():
        assert actual[key].keys() == attributes.keys()
        for name, value in attributes.items():
            if torch.is_tensor(value):
                torch.testing.assert_close(actual[key][name], value, rtol=0, atol=0, equal_nan=True)
            else:
                assert actual[key][name] == value
