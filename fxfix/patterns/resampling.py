"""Reading one axis at computed places, and the transpose of that. Pads, pools and resizes are built from these."""

from torch import Tensor


def add_at(values: Tensor, axis: int, places: Tensor, length: int) -> Tensor:
    """The transpose of `index_select`: add the values into an axis of this length."""
    shape = list(values.shape)
    shape[axis] = length
    return values.new_zeros(shape).index_add(axis % values.dim(), places, values)
