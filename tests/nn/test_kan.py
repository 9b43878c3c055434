import copy
import random
import sys
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load, save
from torch import nn
from torch.nn.functional import silu
from torch.testing import assert_close

from kgmsa.errors import ConfigError, KgmsaError
from kgmsa.nn.backends import kan_basis
from kgmsa.nn.kan.kan_linear import KANLinear
from kgmsa.nn.kan.pykan_model import to_pykan_model

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires CUDA")
parametrize_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=requires_cuda)]
)
parametrize_grid = pytest.mark.parametrize(
    "grid", [(5, (-1, 1)), (1, (-1, 1)), (3, (0.3, 2.5)), (20, (-2, 2))], ids=str
)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def kan():
    return pytest.importorskip("kan")


def create_layer(in_features=6, out_features=4, grid_size=5, grid_range=(-1, 1)):
    """Create a layer with large spline weights; the initial ones are too small to expose errors."""
    layer = KANLinear(in_features, out_features, grid_size, grid_range)
    with torch.no_grad():
        layer.spline_weight.normal_(std=0.5)
        layer.spline_scale.mul_(torch.rand_like(layer.spline_scale) + 0.5)
    return layer


def compute_knots(layer):
    low, high = layer.grid_range
    steps = torch.arange(-3, layer.grid_size + 4, dtype=torch.float64)
    return low + steps * (high - low) / layer.grid_size


def create_inputs(layer):
    """Return inputs on every knot, between knots, and outside the grid."""
    knots = compute_knots(layer).float()
    random_inputs = torch.empty(40, layer.in_features).uniform_(knots[0] - 1, knots[-1] + 1)
    return torch.cat([knots[:, None].expand(-1, layer.in_features), random_inputs])


def compute_reference_output(layer, x):
    """Compute the output of ``layer`` with the Cox-de Boor recursion, in float64."""
    t, x = compute_knots(layer).to(x.device), x.double()
    u = x.unsqueeze(-1)
    splines = ((t[:-1] <= u) & (u < t[1:])).double()
    for k in (1, 2, 3):
        rising = (u - t[: -k - 1]) / (t[k:-1] - t[: -k - 1])
        falling = (t[k + 1 :] - u) / (t[k + 1 :] - t[1:-k])
        splines = rising * splines[..., :-1] + falling * splines[..., 1:]
    weight = layer.spline_weight.double() * layer.spline_scale.double().unsqueeze(1)
    return silu(x) @ layer.base_weight.double().T + torch.einsum("nik,oki->no", splines, weight)


def run_forward_backward(function, x, parameters):
    """Return the output, followed by the gradients of ``x`` and of each parameter."""
    x = x.detach().requires_grad_()
    y = function(x).float()
    grad_output = torch.arange(y.numel(), device=y.device).sin().view_as(y)
    return [y, *torch.autograd.grad(y, [x, *parameters], grad_output)]


def run_layer(layer, x):
    return run_forward_backward(layer, x, layer.parameters())


def run_reference(layer, x):
    return run_forward_backward(lambda x: compute_reference_output(layer, x), x, layer.parameters())


def run_with_autocast(layer, x):
    return run_forward_backward(
        torch.autocast(x.device.type, torch.bfloat16)(layer), x, layer.parameters()
    )


def assert_close_by_norm(actual, expected, tolerance):
    """Compare by relative norm, which tolerates long sums and low precision."""
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        error = actual_tensor.float() - expected_tensor.float()
        assert error.norm() <= tolerance * expected_tensor.float().norm()


def get_random_state():
    _, keys, *rest = np.random.get_state()
    cuda = [state.tolist() for state in torch.cuda.get_rng_state_all()]
    return random.getstate(), keys.tolist(), rest, torch.get_rng_state().tolist(), cuda


@parametrize_device
@parametrize_grid
def test_matches_cox_de_boor_recursion(device, grid):
    layer = create_layer(6, 4, *grid).to(device)
    x = create_inputs(layer).to(device)
    assert_close(run_layer(layer, x), run_reference(layer, x), atol=1e-5, rtol=1e-5)


@parametrize_grid
def test_matches_pykan(kan, grid):
    original = kan.KANLayer(6, 4, num=grid[0], grid_range=grid[1])
    with torch.no_grad():
        original.coef.normal_(std=0.5)
        original.scale_sp.uniform_(0.2, 0.6)
    layer = KANLinear.from_pykan(original)
    x = create_inputs(layer)
    parameters = [original.scale_base, original.scale_sp, original.coef]
    y, grad_x, base, scale, coef = run_forward_backward(lambda x: original(x)[0], x, parameters)
    expected = [y, grad_x, base.T, scale.T, coef.permute(1, 2, 0)]
    assert_close(run_layer(layer, x), expected, atol=1e-5, rtol=1e-5)


def test_initialization_distribution_matches_pykan(kan):
    actual = KANLinear(96, 128)
    expected = KANLinear.from_pykan(kan.KANLayer(96, 128, noise_scale=0.1))
    assert_close(actual.spline_scale, expected.spline_scale)
    assert_close_by_norm([actual.base_weight.std()], [expected.base_weight.std()], 0.03)
    covariances = [
        layer.spline_weight.transpose(0, 1).flatten(1).cov() for layer in (actual, expected)
    ]
    assert_close_by_norm(covariances[:1], covariances[1:], 0.06)


def test_chunked_input_matches_reference_and_is_deterministic():
    layer, x = create_layer(128, 3), torch.randn(1025, 128)
    assert_close_by_norm(run_layer(layer, x), run_reference(layer, x), 1e-5)
    assert_close(run_layer(layer, x), run_layer(layer, x), atol=0, rtol=0)


@parametrize_device
@pytest.mark.parametrize("shape", [(), (0,), (1,), (2, 3), (2, 0, 3)], ids=str)
def test_supports_arbitrary_leading_dimensions(device, shape):
    layer, x = create_layer().to(device), torch.randn(*shape, 6, device=device)
    y, *gradients = run_layer(layer, x)
    assert_close(y, compute_reference_output(layer, x.view(-1, 6)).float().view(*shape, 4))
    assert all(gradient.isfinite().all() for gradient in gradients)


@parametrize_device
def test_inputs_outside_grid_use_only_silu_branch(device):
    layer = create_layer(2, 3).to(device)
    x = torch.tensor([[1000.0, -1000.0], [-1e20, 2.3]], device=device)
    assert_close(run_layer(layer, x), run_reference(layer, x))
    assert all(tensor.isfinite().all() for tensor in run_with_autocast(layer, x))


def test_first_and_second_derivatives():
    layer, x = create_layer(3, 2).double(), torch.randn(5, 3).double().requires_grad_()
    assert torch.autograd.gradcheck(layer, x)
    assert torch.autograd.gradgradcheck(layer, x)


@parametrize_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_is_accurate_on_fine_grid(device, dtype):
    layer = create_layer(grid_size=100).to(device)
    x = create_inputs(layer).to(device, dtype)
    assert_close_by_norm(run_with_autocast(layer, x), run_reference(layer, x), 0.01)
    with torch.autocast(device, torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16


@parametrize_grid
@pytest.mark.parametrize("row_count", [0, 1, 70])
def test_bf16_lookup_table_matches_reference(grid, row_count):
    layer = create_layer(6, 4, *grid)
    x = torch.cat([create_inputs(layer), 3 * torch.randn(row_count, 6)]).bfloat16()
    assert_close_by_norm(run_with_autocast(layer, x), run_reference(layer, x), 0.01)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(x[:row_count]).shape == (row_count, 4)
        assert layer(x * torch.nan).isnan().all()


def test_lookup_table_supports_double_backward():
    def compute_second_derivative(x):
        (gradient,) = torch.autograd.grad(layer(x).sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.sum(), x)

    layer, x = create_layer(), torch.randn(9, 6).bfloat16()
    expected = compute_second_derivative(x.float().requires_grad_())
    with torch.autocast("cpu", torch.bfloat16):
        assert_close_by_norm(compute_second_derivative(x.requires_grad_()), expected, 0.02)


@parametrize_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_bf16_inputs_without_autocast(device, dtype):
    layer = create_layer(grid_size=100).to(device, dtype)
    x = create_inputs(layer).to(device, torch.bfloat16)
    assert_close_by_norm(run_layer(layer, x), run_reference(layer, x), 0.01)
    assert layer(x).dtype == dtype


@pytest.mark.parametrize(
    "arguments",
    [{"grid_size": 0}, {"in_features": 0}, {"grid_range": (1, 1)}, {"grid_range": (0, np.inf)}],
    ids=str,
)
def test_invalid_arguments_raise_config_error(arguments):
    with pytest.raises(ConfigError, match=next(iter(arguments))):
        KANLinear(**{"in_features": 2, "out_features": 2, **arguments})


def test_wrong_input_size_raises_value_error():
    with pytest.raises(ValueError, match=r"\(\*, 6\), got \(2, 12\)"):
        create_layer()(torch.zeros(2, 12))


def test_fused_layer_state_dict_round_trips():
    layer, restored, x = create_layer().fuse(), KANLinear(6, 4), torch.randn(3, 6)
    restored.load_state_dict(load(save(layer.state_dict())))
    assert torch.equal(restored(x), layer(x))


@parametrize_device
def test_compiles_without_graph_breaks(device):
    layer = create_layer().to(device).fuse()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    x = create_inputs(layer).to(device)
    assert_close(run_layer(compiled, x), run_reference(layer, x), atol=1e-5, rtol=1e-5)


@parametrize_device
def test_fused_matches_eager_and_compiles_once(device):
    warmup_layer, x = create_layer().to(device).fuse(), torch.randn(100, 6, device=device)
    state = get_random_state()
    warmup_layer(x)
    assert get_random_state() == state
    if kan_basis._get_compiled_kernels(x.device, x.dtype, x.dtype) is kan_basis._EAGER_KERNELS:
        pytest.skip("requires a compiler")
    cases = [(128, 5, 513), (64, 5, 128), (70, 12, 70), (9, 5, 99), (1, 5, 99), (8, 5, 0)]
    for width, grid_size, row_count in cases:
        eager = create_layer(width, 4, grid_size).to(device)
        fused, x = copy.deepcopy(eager).fuse(), torch.randn(width, row_count, device=device).T
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_close_by_norm(run_layer(fused, x), run_layer(eager, x), 1e-5)
            assert_close(run_layer(fused, x), run_layer(fused, x), atol=0, rtol=0)
            with torch.inference_mode():
                assert_close_by_norm([fused(x.clone())], [eager(x)], 1e-5)


def test_compile_failure_logs_once_and_falls_back_to_eager(monkeypatch):
    def raise_compiler_error(*arguments):
        raise RuntimeError("No working C++ compiler found\nA long explanation")

    messages = []
    monkeypatch.setattr(torch, "compile", lambda *arguments, **options: raise_compiler_error)
    monkeypatch.setattr("kgmsa.utils.device.logger.warning", messages.append)
    monkeypatch.setattr(
        kan_basis, "_get_compiled_kernels", cache(kan_basis._get_compiled_kernels.__wrapped__)
    )
    for layer in (create_layer(), create_layer()):
        x = torch.randn(100, 6)
        expected = run_layer(layer, x)
        assert_close(run_layer(layer.fuse(), x), expected, atol=0, rtol=0)
    (message,) = messages
    assert (
        "falling back to eager mode" in message
        and "C++ compiler" in message
        and "\n" not in message
    )


@requires_cuda
@pytest.mark.parametrize("fused", [False, True])
def test_cuda_does_not_synchronize_with_host(fused):
    layer, x = create_layer(128, 64).cuda(), torch.randn(300, 128, device="cuda")
    layer.fused = fused
    run_with_autocast(layer, x.repeat(2, 1))  # Warm-up: compilation may synchronize.
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = run_with_autocast(layer, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close_by_norm(actual, run_reference(layer, x), 0.01)


@parametrize_grid
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_round_trip_through_pykan(kan, grid, dtype):
    layer = create_layer(6, 4, *grid).to(dtype)
    converted, x = layer.to_pykan(), create_inputs(layer).to(dtype)
    assert_close(converted(x)[0], layer(x), atol=1e-5, rtol=1e-5)
    restored = KANLinear.from_pykan(converted)
    assert_close(restored.state_dict(), layer.state_dict(), atol=0, rtol=0)
    assert (restored.grid_size, restored.grid_range) == (grid[0], pytest.approx(grid[1]))


def test_from_pykan_applies_mask(kan):
    original, x = kan.KANLayer(6, 4, sparse_init=True), torch.randn(9, 6)
    assert_close(KANLinear.from_pykan(original)(x), original(x)[0])


def test_conversion_preserves_random_state_and_writes_no_files(kan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layer = create_layer()
    state = get_random_state()
    KANLinear.from_pykan(layer.to_pykan())
    to_pykan_model([layer])
    assert get_random_state() == state
    assert not list(tmp_path.iterdir())


def test_from_pykan_rejects_unsupported_layers(kan):
    nonuniform_grid_layer = kan.KANLayer(3, 2)
    nonuniform_grid_layer.update_grid_from_samples(torch.randn(50, 3))
    invalid_cases = {
        "uniform grid": nonuniform_grid_layer,
        "k=2": kan.KANLayer(3, 2, k=2),
        "SiLU": kan.KANLayer(3, 2, base_fun=nn.Identity()),
    }
    for message, layer in invalid_cases.items():
        with pytest.raises(ConfigError, match=message):
            KANLinear.from_pykan(layer)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pykan_model_supports_plotting_and_symbolic_regression(kan, tmp_path, monkeypatch):
    from matplotlib import pyplot

    monkeypatch.chdir(tmp_path)
    pyplot.switch_backend("agg")
    layers = nn.Sequential(create_layer(2, 1), create_layer(1, 1, 7, (-2, 2)))
    model, x = to_pykan_model(layers), torch.randn(50, 2)
    assert_close(model(x), layers(x))
    model.plot(folder="figures")
    pyplot.close("all")
    model.auto_symbolic(lib=["x"], verbose=0)
    (formula,), variables = model.symbolic_formula()
    assert formula.free_symbols == set(variables)
    assert [path.name for path in tmp_path.iterdir()] == ["figures"]


def test_to_pykan_model_rejects_invalid_layers():
    layer = KANLinear(2, 3)
    invalid_cases = {
        "at least one": [],
        "LayerNorm": [layer, nn.LayerNorm(3)],
        "matching sizes": [layer, layer],
    }
    for message, layers in invalid_cases.items():
        with pytest.raises(ConfigError, match=message):
            to_pykan_model(layers)


def test_missing_pykan_error_names_package_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "kan", None)
    with pytest.raises(KgmsaError, match=r"kgmsa\[pykan\]"):
        KANLinear(2, 2).to_pykan()


@pytest.mark.parametrize("row_count", [0, 1, 5000])
@pytest.mark.parametrize("out_features", [1, 64])
def test_weight_update_invalidates_bf16_inference_cache(row_count, out_features):
    layer, x = KANLinear(24, out_features).eval(), torch.randn(row_count, 24).bfloat16()
    for parameter in layer.parameters():
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            layer(x)
            parameter.data.add_(0.3)
            predicted = layer(x)
        with torch.autocast("cpu", torch.bfloat16):
            torch.testing.assert_close(predicted, layer(x), atol=0.02, rtol=0.02)
