"""One call of a realistic size for each kind of cure: name -> (function, shapes of its float32 inputs)."""

import torch
import torch.nn.functional as F

aten = torch.ops.aten
IMAGES, SIGNALS = (8, 32, 128, 128), (8, 256, 1050)


def places(x, count):
    return torch.arange(count, device=x.device) * 7 % len(x)


def spectrum(x):
    return torch.view_as_complex(x)


TIMED = {
    "avg_pool1d(100, 100, ceil_mode=True)": (lambda x: F.avg_pool1d(x, 100, 100, ceil_mode=True), [SIGNALS]),
    "overlap-add, hop 1024": (
        lambda x: aten.unfold_backward(x, [1, 468 * 1024 + 2048], 1, 2048, 1024),
        [(1, 469, 2048)],
    ),
    "irfft": (lambda x: torch.fft.irfft(spectrum(x), 2048), [(469, 1025, 2)]),
}

CASES = TIMED | {
    "avg_pool2d(16, 4)": (lambda x: F.avg_pool2d(x, 16, 4), [IMAGES]),
    "avg_pool1d(100), gradient": (
        lambda g, x: aten.avg_pool2d_backward(g, x, [1, 100], [1, 100], [0, 0], True, True, None),
        [(8, 256, 1, 11), (8, 256, 1, 1050)],
    ),
    "avg_pool3d(3, 2, 1)": (lambda x: F.avg_pool3d(x, 3, 2, 1), [(2, 8, 32, 64, 64)]),
    "adaptive_avg_pool3d": (lambda x: F.adaptive_avg_pool3d(x, 5), [(2, 8, 32, 64, 64)]),
    "adaptive_max_pool2d": (lambda x: F.adaptive_max_pool2d(x, 7), [IMAGES]),
    "max_pool1d(200)": (lambda x: aten.max_pool2d_with_indices(x, [1, 200])[0], [(8, 256, 1, 1050)]),
    "max_pool2d(3, 2, 1) with indices": (lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), [IMAGES]),
    "conv1d, stride 160": (lambda x, w: F.conv1d(x, w, stride=160), [(8, 1, 160_000), (402, 1, 400)]),
    "conv1d, dilation 512": (lambda x, w: F.conv1d(x, w, padding=512, dilation=512), [(2, 64, 16_000), (64, 64, 3)]),
    "conv1d, kernel 1024": (lambda x, w: F.conv1d(x, w), [(8, 16, 16_000), (16, 16, 1024)]),
    "conv_transpose1d, stride 256": (
        lambda x, w: F.conv_transpose1d(x, w, stride=256),
        [(8, 514, 400), (514, 1, 1024)],
    ),
    "rfft": (lambda x: torch.fft.rfft(x), [(469, 2048)]),
    "ifft": (lambda x: torch.fft.ifft(spectrum(x)), [(469, 2048, 2)]),
    "complex indexing": (lambda x: spectrum(x)[places(x, 4096)], [(4096, 64, 2)]),
    "complex magnitude": (lambda x: spectrum(x).abs(), [(469, 1025, 2)]),
    "unfold": (lambda x: x.unfold(-1, 400, 160) * 2, [(8, 160_000)]),
    "im2col": (lambda x: F.unfold(x, 3, padding=1), [(8, 32, 64, 64)]),
    "col2im": (lambda x: F.fold(x, (64, 64), 3, padding=1), [(8, 288, 4096)]),
    "replicating pad": (lambda x: F.pad(x, (3, 3, 3, 3), "replicate"), [IMAGES]),
    "bilinear resize": (lambda x: aten.upsample_bilinear2d(x, [256, 256], False), [IMAGES]),
    "bicubic resize": (lambda x: aten.upsample_bicubic2d(x, [200, 200], False), [IMAGES]),
    "instance_norm": (lambda x: F.instance_norm(x), [IMAGES]),
    "var": (lambda x: x.var(-1), [SIGNALS]),
    "amin": (lambda x: x.amin((0, 2)), [SIGNALS]),
    "roll": (lambda x: x.roll((3, 3), (2, 3)), [IMAGES]),
    "index_put": (lambda x, v: x.index_put((places(x, len(v)),), v), [(8192, 256), (4096, 256)]),
    "index_put, accumulating": (lambda x, v: x.index_put((places(x, len(v)),), v, True), [(8192, 256), (4096, 256)]),
    "scatter_reduce(amax)": (
        lambda x, v: x.scatter_reduce(0, places(x, len(v))[:, None].expand(v.shape), v, "amax"),
        [(8192, 256), (4096, 256)],
    ),
    "cumprod": (lambda x: x.cumprod(-1), [SIGNALS]),
    "median": (lambda x: x.median(-1), [SIGNALS]),
}
