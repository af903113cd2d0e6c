"""Each size rule and view rule keeps its sizes symbolic, in the calls that models make."""

import contextlib

import pytest
import torch
from torch import nn

import torchtrace

W, B, KERNEL = torch.randn(8, 8), torch.randn(8), torch.randn(4, 8, 3, 3)
LSTM, ATTENTION = nn.LSTM(8, 4, 2, bidirectional=True), nn.MultiheadAttention(8, 2, batch_first=True)

# `x` is [n, m, 8], `image` is [n, 8, m, 2m], and `index` is [n, m] with values below 8.
CALLS = """
x * x[0] + B; x.clone().copy_(x[:1]); x.new_zeros(n, m + 1); torch.empty_strided((n, m), (1, n)).zero_()
torch.arange(1, 2 * n, 2); torch.eye(n, m); torch.full((n, m), m)
torch.cat([x, x[1:]]); torch.stack([x, x], 1); x.repeat(2, 1, m); x.roll(1, 1); x.flip(0); x.tril()
x.sort(1)[0]
F.pad(x, (0, 1, n, 0)); F.pad(image, (1, 2, 2, 1), "reflect"); F.pixel_shuffle(image, 2)
F.embedding(index, W); x.index_select(2, index[0]); x.gather(2, index[..., None]); W[index]; x[:, :, index[0]]
F.one_hot(index, 8); x.repeat_interleave(2, 1); torch.searchsorted(B.sort()[0], x)
x.scatter(2, index[..., None], 1)
x.sum(1); x.amax((0, 2), True); x.var(1); x.max(1)[1]; x.cumsum(1); x.softmax(1); x.topk(3, 1)[0]
x.norm(dim=1)
F.mse_loss(x, x.flip(0)); F.cross_entropy(x.flatten(0, 1), index.flatten()); F.cross_entropy(x.mT, index)
F.binary_cross_entropy_with_logits(x, x.sigmoid()); F.smooth_l1_loss(x, x.flip(0)); F.l1_loss(x, x.flip(0))
x @ W; x @ x.mT; x[0] @ B; x[0, :, 0].dot(x[1, :, 0]); F.linear(x, W, B); F.linear(x.transpose(0, 1), W)
torch.einsum("abc,adc->abd", x, x); torch.baddbmm(x[..., :1], x, x.mT); F.glu(x); F.normalize(x)
F.layer_norm(x, (8,), B, B); F.rms_norm(x, (8,), B); F.group_norm(image, 2); F.batch_norm(image, B, B.abs())
torch._weight_norm(x, x[:, :1, :1]); F.scaled_dot_product_attention(*[x[:, None]] * 3, is_causal=True)
F.scaled_dot_product_attention(x, x, x, x @ x.mT > -9); LSTM(x)[0]; ATTENTION(x, x, x)[0]
F.dropout(x, 0.5, False)
F.conv2d(image, KERNEL, None, 2, 1); F.conv_transpose2d(image[:, :4], KERNEL, None, 2)
F.conv1d(x.mT, KERNEL[..., 0])
F.max_pool2d(image, 3, 2, ceil_mode=True); F.avg_pool2d(image, 2); F.max_pool1d(x.mT, 2)
F.adaptive_avg_pool2d(image, 3)
F.interpolate(image, scale_factor=1.5); F.interpolate(image, (m, n), mode="bilinear")
F.grid_sample(image, image.permute(0, 2, 3, 1)[..., :2], align_corners=False)
x.view(-1, 4); x.mT.reshape(n, -1); x.as_strided((n, 8), (8, 1)); x[:, :1].expand(2, -1, n, 8)
x.permute(2, 0, 1)
x[1:, -3:, ::2]; x.select(1, m // 2)[-1]; x[:, None].squeeze(); x.split([2, m - 2], 1)[1]; x.chunk(2, 1)[1]
x.unbind(2)[3]
x.unfold(1, 3, 2); x.diagonal(1, 1, 2); x.detach(); x.clone().unsqueeze_(1); x.unflatten(2, (2, 4))
torch.broadcast_tensors(x, B)[1]; x.clamp(max=n); torch.where(x > 0, x, m); x.view_as(x); x.tile(2)
"""
MODES = {"no_grad": torch.no_grad, "inference": torch.inference_mode, "grad": contextlib.nullcontext}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "call", [call.strip() for line in CALLS.split("\n") for call in line.split(";") if call]
)
def test_one_graph_serves_three_sizes(call, mode):
    scope = {**globals(), "F": nn.functional}
    exec(
        f"def function(x, image, index):\n    n, m = index.shape\n    y = {call}\n    return y, y.shape",
        scope,
    )
    optimized = torchtrace.optimize(nopython=True)(scope["function"])
    with MODES[mode]():
        for n, m in [(4, 12), (6, 11), (9, 17), (5, 21)]:
            floats = [
                torch.randn(shape, requires_grad=mode == "grad") for shape in [(n, m, 8), (n, 8, m, 2 * m)]
            ]
            inputs = *floats, torch.randint(8, (n, m))
            torch.testing.assert_close(optimized(*inputs), scope["function"](*inputs), check_stride=True)
    stubs = torchtrace.stubs()
    assert [(stub.calls, stub.fallbacks) for stub in stubs] == [(1, {}), (3, {})], [
        guard for guard in stubs[1].guards if "(for" in guard
    ]
