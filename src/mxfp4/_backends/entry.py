"""The first lines of a compiled back end's `Run`, which turn a call's tensors into addresses."""

from functools import partial

from torch import Tensor

from mxfp4._backends.call import OPERANDS, WEIGHT_OPERANDS, Call
from mxfp4._core.memory import ALIGNMENT, own_copy
from mxfp4._runtime.launcher import Entry

# What a quantiser's program is given. x's rows are evenly spaced, here as in a call, and the
# spacing is given both in bytes and in 16-byte vectors.
QUANTIZER_ENTRY = Entry(
    ("x", "row_bytes", "codes", "scales"),
    [f"row_vectors = row_bytes // {ALIGNMENT}"],
    constants={"x_scales": 0},
)
DEQUANTIZER_ENTRY = Entry(("codes", "scales", "first_block", "out"))


def as_rows(tensor: Tensor, alignment: int, most_row_bytes: float) -> tuple[Tensor, int]:
    """The tensor as evenly spaced, aligned rows, and the bytes from one to the next."""
    row_bytes = dense_row_bytes = tensor.shape[-1] * tensor.itemsize
    if not tensor.is_contiguous():
        tensor = tensor.reshape(-1, tensor.shape[-1])
        row_bytes = tensor.stride(0) * tensor.itemsize
        if tensor.stride(1) != 1 or row_bytes > most_row_bytes:
            return own_copy(tensor), dense_row_bytes
    if (tensor.data_ptr() | row_bytes) % alignment:
        return own_copy(tensor), dense_row_bytes
    return tensor, row_bytes


def constants_of(call: Call) -> dict[str, int]:
    """A program may name any of `OPERANDS`, and `out`. Those that the call lacks are 0."""
    gemm, constants = call.first, dict.fromkeys(set(OPERANDS) - set(call.operands), 0)
    if gemm.x.is_strided:
        return constants
    row_bytes = gemm.inputs * gemm.x.dtype.itemsize if gemm.x.is_float else gemm.k // 2
    return constants | {"row_bytes": row_bytes, "row_vectors": row_bytes // ALIGNMENT}


def call_entry(call: Call, alignment: int, most_row_bytes: float) -> Entry:
    """Every eager call pays for each line, so it gets only those that it needs.

    Copies stay in locals until the launch.
    """
    gemm, names = call.first, call.operands
    constants = constants_of(call)
    lines = ["".join(f"{name}_tensor, " for name in names) + "= operands"]
    if gemm.x.is_strided:
        lines += ["x_tensor, row_bytes = as_rows(x_tensor)", *QUANTIZER_ENTRY.lines]
    # Dense kernels read the others a value at a time. A graph's weights can be any views.
    aligned = {*names} if call.has_picks else {"x", "residual", "gain"}
    for (codes, scales, _), each in zip(WEIGHT_OPERANDS, call.products, strict=False):
        aligned |= {codes, scales} if each.weight.is_shuffled else {codes}
    for name in names:
        if name in aligned and alignment > 1:
            lines += [
                f"if ({name} := {name}_tensor.data_ptr()) % {alignment}:",
                f"    {name} = ({name}_tensor := own_copy({name}_tensor)).data_ptr()",
            ]
        else:
            lines += [f"{name} = {name}_tensor.data_ptr()"]
    rows = partial(as_rows, alignment=alignment, most_row_bytes=most_row_bytes)
    scope = {"as_rows": rows, "own_copy": own_copy}
    return Entry(("operands", "result"), [*lines, "out = result.data_ptr()"], scope, constants)
