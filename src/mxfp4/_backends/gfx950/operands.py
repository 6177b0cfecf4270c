"""The kernels' one argument: `Operands` in kernels/operands.hpp."""

from mxfp4._runtime.program import Arguments

Value = int | str


def operands(
    x: tuple[Value, Value, Value, int, int, int],
    quantized_x: tuple[Value, Value] = (0, 0),
    weight: tuple[Value, Value] = (0, 0),
    output: tuple[Value, Value] = (0, 0),
    partial_sums: Value = 0,
) -> Arguments:
    """`x` is (values, scales, row bytes, tokens, blocks, rule carry), and `output` (values, bias).

    The other pairs are (codes, scales).
    """
    return Arguments((*x, *quantized_x, *weight, *output, partial_sums), "=QQIIII QQ QQ QQ Q")
