"""The benchmarks behind `rlhf-ext bench`: workloads, contenders, timing and results."""

from rlhf_ext._bench.contenders import built_in
from rlhf_ext._bench.results import Result, heading, machine, table, write
from rlhf_ext._bench.timing import Timing, WrongResultError
from rlhf_ext._bench.workloads import (
    DIFFERENTIABLE,
    DTYPES,
    LINEAR,
    MASK_DTYPES,
    OPS,
    OVER_BUFFERS,
    OVER_LOGITS,
    Inputs,
    Workload,
)
