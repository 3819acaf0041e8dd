"""What every run needs: its folder, checkpoints, processes, optimiser, signals and logs."""

from rlhf_ext._runs._adam import Adam
from rlhf_ext._runs._checkpoint import (
    checkpoint_step,
    fingerprint,
    load_checkpoint,
    save_checkpoint,
)
from rlhf_ext._runs._checksums import check_seal, seal
from rlhf_ext._runs._digests import digest_of, may_read_differently
from rlhf_ext._runs._engine import Engine, Pass
from rlhf_ext._runs._folder import (
    AFTER,
    BEFORE,
    CHECKPOINT,
    CONFIG,
    METRICS,
    MODEL,
    SUMMARY,
    check_room,
    read_metrics,
)
from rlhf_ext._runs._functions import (
    blame_of,
    blamed,
    import_callable,
    import_function,
    names_function,
    on_event_loop,
    users_code,
)
from rlhf_ext._runs._launcher import without_launcher_config
from rlhf_ext._runs._locks import is_running
from rlhf_ext._runs._ranks import Ranks
from rlhf_ext._runs._run import Run, claimed, hold_out_of, saved_facts, saved_settings
from rlhf_ext._runs._samples import (
    KEPT_RESPONSES,
    Response,
    first_to_each_prompt,
    read_samples,
    score_again,
    write_samples,
)
from rlhf_ext._runs._sharding import collected, laid_out_as, shard, whole
from rlhf_ext._runs._signals import Stop, StoppedError, stop_requests
from rlhf_ext._runs._trackers import check_trackers_installed, metrics_log
