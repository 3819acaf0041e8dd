"""Fresh interpreters, and a local Ray that stays on loopback and reports to nobody."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from build_tools.graph import ROOT


@contextlib.contextmanager
def local_ray(**options):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        # Without this file Ray asks the clouds' metadata services where it is running.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        with mock.patch.dict(os.environ, HOME=home, RAY_TMPDIR=home, RAY_USAGE_STATS_ENABLED="0"):
            import ray

            assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "RAY_ON_LOOPBACK is not set"
            sizes = {"num_cpus": 2, "num_gpus": 0, "object_store_memory": 200_000_000}
            ray.init(address="local", include_dashboard=False, **sizes, **options)
            try:
                yield
            finally:
                ray.shutdown()


# Ray reads these when it is imported.
RAY_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_DEDUP_LOGS": "0"}


def run_python(*arguments, python=sys.executable, **environment):
    done = subprocess.run(
        [python, *arguments],
        env={**os.environ, **RAY_ON_LOOPBACK, **environment},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return done
