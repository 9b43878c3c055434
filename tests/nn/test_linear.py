import torch

from kgmsa.nn.linear import NodeNorm


def test_node_norm_gradient_matches_float32_for_many_bf16_rows():
    norm, x, grad_output = NodeNorm(16), *(torch.randn(2, 20_000, 16) + 0.2).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        out = norm(x)
    actual = torch.autograd.grad(out, [*norm.parameters()], grad_output)
    expected = torch.autograd.grad(norm(x.float()), [*norm.parameters()], grad_output.float())
    torch.testing.assert_close(actual, expected)
