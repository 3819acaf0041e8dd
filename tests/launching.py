"""Runs a module in processes of its own: under a launcher, or forked from a server of imports."""

import atexit
import multiprocessing
import multiprocessing.connection
import os
import runpy
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from build_tools.graph import ROOT

LAUNCHERS = {
    "torchrun": "torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port",
    "accelerate": "accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port",
}

# These imports take longer than most runs on a toy model do.
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    ["peft", "transformers.models.gpt2.modeling_gpt2", "transformers.trainer", "rlhf_ext._cli"]
)


def launch(launcher, *arguments, device="cpu"):
    """Runs two ranks under one of LAUNCHERS, or with "fork" as torchrun would."""
    cards = "" if device == "cpu" else os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    settings = {"CUDA_VISIBLE_DEVICES": cards, "GLOO_SOCKET_IFNAME": "lo"}
    if launcher == "fork" and not torch.cuda.is_available():  # CUDA does not survive a fork.
        settings |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        settings |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
        return forked(arguments, *(settings | {"RANK": r, "LOCAL_RANK": r} for r in "01"))
    command = LAUNCHERS["torchrun" if launcher == "fork" else launcher].split()
    return _started([*command, port, "-m", *arguments], settings)


def run_command(launcher, *arguments):
    """It must succeed, and leave no thread of gloo to abort it while Python shuts down."""
    done = launch(launcher, "tests.exiting", *arguments)
    assert done.returncode == 0, done.stderr
    assert "on return: 0 gloo" not in done.stdout
    assert done.stdout.count("at exit: 0 gloo") == 2, done.stdout


def run_on_cpu(*arguments, timeout):
    """`python -m` with these arguments, in one process that sees no GPU."""
    settings = {"CUDA_VISIBLE_DEVICES": "", "TOKENIZERS_PARALLELISM": "false"}
    return (_started if torch.cuda.is_available() else forked)(arguments, settings, timeout=timeout)


def _started(arguments, settings, timeout=300):
    command = [sys.executable, "-m", *map(str, arguments)]
    options = {"capture_output": True, "text": True, "timeout": timeout}
    return subprocess.run(command, cwd=ROOT, env=os.environ | settings, **options)


def forked(arguments, *settings, timeout=300):
    """`python -m` in a process for each of the `settings`. When one fails, the rest are killed."""
    with tempfile.TemporaryDirectory() as folder:
        streams = Path(folder, "stdout"), Path(folder, "stderr")
        given = [(list(map(str, arguments)), os.environ | own, streams) for own in settings]
        running, status = [_SERVER.Process(target=_run, args=own) for own in given], 0
        for process in running:
            process.start()
        try:
            while running and not status:
                ended = multiprocessing.connection.wait([p.sentinel for p in running], timeout)
                assert ended, "timed out"
                process = next(p for p in running if p.sentinel in ended)
                process.join()
                running.remove(process)
                status = process.exitcode
        finally:
            for process in running:
                process.kill()
                process.join()
        return subprocess.CompletedProcess(arguments, status, *(x.read_text() for x in streams))


def _run(arguments, environment, streams):
    for descriptor, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(ROOT)
    torch.set_num_threads(1)
    sys.argv = arguments
    try:
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    finally:
        atexit._run_exitfuncs()  # A forked process would skip them.
