"""Runs `rlhf-ext train` under a launcher, with a mishap in one rank. Prints how each rank ended."""

import atexit
import datetime
import os
import sys
import time
import traceback

import torch
from torch import distributed

from rlhf_ext._cli import _train_outputs, main
from rlhf_ext._errors import UserValueError
from rlhf_ext._lm.models import _saving
from rlhf_ext.train import _ppo

RANK = int(os.environ["RANK"])
TIMEOUT = datetime.timedelta(seconds=3)


def slow_save():
    """The first rank takes longer than the default group would wait."""
    write = _saving.write_model

    def slowly(*arguments, **options):
        time.sleep(2 * TIMEOUT.seconds)
        write(*arguments, **options)

    def hasty(self, latest, **options):
        if options:  # The last save, when no slow start can be taken for a fault.
            distributed.distributed_c10d._set_pg_timeout(TIMEOUT)
        save(self, latest, **options)

    save = _train_outputs.Outputs.save
    _saving.write_model, _train_outputs.Outputs.save = slowly, hasty


def out_of_memory_in_backward():
    loss_of = _ppo.BatchLoss._of

    def failing(self, *arguments):
        if RANK == 1 and self.models.adam.steps == self.models.config.epochs:
            raise torch.OutOfMemoryError("no room")
        return loss_of(self, *arguments)

    _ppo.BatchLoss._of = failing


def an_error_in_one_rank_alone():
    def failing(*_):
        raise UserValueError("only here")

    if RANK == 1:
        _ppo.describe = failing


def report(text):
    print(f"rank {RANK} {text}\n", end="", flush=True)


if __name__ == "__main__":
    if os.environ["CUDA_VISIBLE_DEVICES"] and torch.cuda.device_count() == 1:
        # NCCL lets two ranks share a card if it takes them for two machines.
        os.environ |= {"NCCL_HOSTID": f"rank{RANK}", "NCCL_SOCKET_IFNAME": "lo", "LOCAL_RANK": "0"}
    # The first registered runs last.
    atexit.register(lambda: report(f"has a group at exit: {distributed.is_initialized()}"))
    globals()[sys.argv[1]]()
    # It exits with 0, or the launcher would stop the other rank and hide that it hangs.
    try:
        report(f"returned {main(sys.argv[2:])}")
    except RuntimeError:
        traceback.print_exc()
        report("lost the other")
