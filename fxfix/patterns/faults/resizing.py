"""`interpolate`."""

from typing import Any

import torch
import torch.nn.functional as F

from fxfix.patterns.fault import ACLNN, GE, Call, Documented, Example, Fault, ReadInSource, Scope
from fxfix.patterns.lowerings.resizing import Axis, resized_axes, weighted_taps, with_backwards
from fxfix.patterns.toolkit import aten, is_static


def _is_too_steep(call: Call, **arguments: Any) -> bool:
    if "linear1d" not in call.op.name():
        return any(axis.length > 50 * axis.count for axis in resized_axes(**arguments))
    (axis,) = resized_axes(**arguments)
    return bool(axis.length > 500 * axis.count or axis.count > 500 * axis.length)


def _factor_matters(**arguments: Any) -> bool:
    def is_implied(axis: Axis) -> bool:
        if not axis.factor or axis.factor == int(axis.factor):
            return True
        return is_static(axis.length, axis.count) and axis.length * axis.factor == axis.count

    return not all(map(is_implied, resized_axes(**arguments)))


def _ignores_factor(call: Call) -> bool:
    def attributes(**changes: Any) -> list[Any]:
        return [(op.type, op.attrs.get("value"), op.attrs.get("scales")) for op in call.lowered(**changes) or ()]

    return attributes() == attributes(scales_h=None, scales_w=None)


RESIZE_NEAREST_FACTOR = Fault(
    "resize_nearest_factor",
    op=with_backwards("upsample_nearest2d"),
    when=_factor_matters,
    mended=lambda call: not _ignores_factor(call),
    reason="the converter steps by the ratio of the sizes and not by scale_factor, so it silently reads other pixels",
    applies=Scope(routes={GE}),
    evidence=ReadInSource("torchair, ge_converter/aten/upsample_nearest2d.py and upsample_nearest2d_backward.py"),
    examples=[Example(lambda x: F.interpolate(x, scale_factor=1.7), lambda: [torch.randn(2, 3, 9, 7)])],
)

RESIZE_RATIO = Fault(
    "resize_ratio",
    op=with_backwards("_upsample_bicubic2d_aa", "upsample_trilinear3d"),
    when=_is_too_steep,
    reason="aclnn's antialiased bicubic and trilinear resizes shrink by 50 times at most",
    applies=Scope(routes={ACLNN}),
    evidence=Documented("CANN ops-cv, the manuals of aclnnUpsampleBicubic2dAA and aclnnUpsampleTrilinear3d"),
    examples=[
        Example(lambda x: F.interpolate(x, (3, 2), mode="bicubic", antialias=True), lambda: [torch.randn(1, 2, 4, 120)])
    ],
)

RESIZE_LINEAR_RATIO = Fault(
    "resize_linear_ratio",
    op=[*with_backwards("_upsample_bilinear2d_aa"), aten.upsample_linear1d_backward.default],
    when=_is_too_steep,
    reason="aclnn's antialiased bilinear resize shrinks by up to 50 times, and its 1D gradient takes ratios up to 500",
    applies=Scope(routes={ACLNN}, families={"A2", "A3"}),
    evidence=Documented("CANN ops-cv, image/upsample_bilinear2d_aa/docs/aclnnUpsampleBilinear2dAA.md and its siblings"),
    examples=[
        Example(
            lambda x: F.interpolate(x, (3, 2), mode="bilinear", antialias=True), lambda: [torch.randn(1, 2, 4, 120)]
        )
    ],
)


for _fault in (RESIZE_NEAREST_FACTOR, RESIZE_RATIO, RESIZE_LINEAR_RATIO):
    _fault.cure(weighted_taps)
