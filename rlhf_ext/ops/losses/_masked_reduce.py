"""The reduction on its own, as a loss whose terms are its input."""

from torch import Tensor

from rlhf_ext._arguments import Batch
from rlhf_ext._backend import serves
from rlhf_ext.ops.losses._declaration import WITH_ROW_REDUCTIONS, Terms, per_token_loss
from rlhf_ext.ops.losses._reduction import check_reduction
from rlhf_ext.ops.losses._run import run_loss


def masked_reduce(
    x: Tensor,
    mask: Tensor | None = None,
    *,
    reduction: str = "token_mean",
    normalizer: float | Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """The sum or mean of the unmasked entries: for an entropy bonus, or a loss of your own.

    Args:
        x: `[..., T]`.
        mask: `[..., T]`. Whatever a masked position holds reaches no result and no gradient.
        reduction: "none" (per token), "sum", "token_mean" (the sum over the number of unmasked
            tokens), "seq_mean_token_mean" (the sum of the rows' means over the number of non-empty
            rows) or "seq_mean_token_sum" (the sum over the number of non-empty rows). This op
            alone also has "row_sum" and "row_mean": a number for each row, 0 for an empty one.
        normalizer: a number or 0-d tensor that replaces the denominator; 0 gives 0. Given the
            whole batch's count, the results of its micro-batches add up to the whole batch's.
        cu_seqlens: `[S + 1]` row offsets. Token tensors are then `[N]` or `[1, N]`, and
            per-row ones `[S]`.
    """
    batch = Batch("x", x, cu_seqlens)
    batch.mask(mask)
    reducing = check_reduction(batch, mask, cu_seqlens, reduction, normalizer, WITH_ROW_REDUCTIONS)
    return run_loss(unchanged_terms, serves(x), x, (), (), reducing)


@per_token_loss("masked_reduce")
def unchanged_terms(x: Tensor) -> Terms:
    """The formula of `masked_reduce`: each token's term is `x` itself."""
    return x, []
