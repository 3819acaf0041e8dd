"""Runs a module in two processes."""

import os
import socket
import subprocess
import sys

from build_tools.graph import ROOT


def launch(launcher, *arguments, device="cpu"):
    cards = "" if device == "cpu" else os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = {
        "torchrun": "torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 "
        "--master-port",
        "accelerate": "accelerate.commands.launch --multi_gpu --num_processes 2 "
        "--main_process_port",
    }[launcher]
    return subprocess.run(
        [sys.executable, "-m", *command.split(), str(port), "-m", *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": cards, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )


def run_command(launcher, *arguments):
    """It must succeed, and leave no thread of gloo to abort it while Python shuts down."""
    done = launch(launcher, "tests.exiting", *arguments)
    assert done.returncode == 0, done.stderr
    assert "on return: 0 gloo" not in done.stdout
    assert done.stdout.count("at exit: 0 gloo") == 2, done.stdout
