"""What cuBLASLt 13.1 was found always to choose on the H100 and the H200, so that no table is needed."""

from mmaemu.library.choices import ALIGNED, ONE_OF_SEVERAL, Choice, Shape, Variant

MIB = 1 << 20
SHORT_K = {"none": 2560, "tensor": 5120}  # no part is shorter than 20 tiles
# Adding parts costs more as the output grows, and a split saves more as K does. No 16-bit output was seen to split
# beyond K^2 / 59 on the H100, nor beyond K^2 / 15 on the H200, whose memory is faster. Tensor-wise FP8 ends at
# K^2 / 194 on the H100; on the H200 it has no such end.
_WORTH_SPLITTING = {("h100", "none"): 45, ("h200", "none"): 10, ("h100", "tensor"): 150}


def is_aligned(call: Shape, variant: Variant) -> bool:
    """Whether each operand of `mm`, and the result, start every row or column at a multiple of 16 bytes."""
    m, n, k, _ = call
    lengths = m if variant.layout[0] == "t" else k, k if variant.layout[1] == "t" else n, n
    values = 4 if variant.a == "tf32" else 8
    return min(variant.alignment) == ALIGNED and not any(length % values for length in lengths)


def unsplit_from_outputs(k: int, variant: Variant, card: str, workspace: int) -> int:
    """The M * N from which an aligned 16-bit or FP8 call is one chain. Two float32 parts must fit the workspace."""
    if k <= SHORT_K.get(variant.scaling, SHORT_K["tensor"]):
        return 0
    if workspace == 32 * MIB and (divisor := _WORTH_SPLITTING.get((card, variant.scaling))):
        return min(workspace // 8 + 1, max(k, 3000) ** 2 // divisor)
    return workspace // 8 + 1


def by_rule(call: Shape, variant: Variant, card: str, workspace: int) -> Choice | None:
    if variant.scaling == "none" and not is_aligned(call, variant):
        return None
    if variant.a == "tf32":
        on_tensor_cores = call.batch > 1 and min(call.m, call.n) > 16 and call.k >= 64 and call.k % 8 == 0
        return Choice(1, ONE_OF_SEVERAL) if on_tensor_cores else None
    unsplit = call.batch > 1 or call.m * call.n >= unsplit_from_outputs(call.k, variant, card, workspace)
    return Choice(1) if unsplit else None


def as_recorded(call: Shape, variant: Variant, workspace: int) -> Variant:
    """The variant that the tables hold in place of this one, since no call has told the two apart."""
    if variant.scaling != "none" or variant.a == "tf32" or not is_aligned(call, variant):
        return variant
    return variant._replace(out=variant.a, bias=variant.bias or workspace == MIB)
