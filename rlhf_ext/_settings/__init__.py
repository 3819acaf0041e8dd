"""Settings: their fields and groups, flags, TOML files and presets."""

from rlhf_ext._settings._fields import (
    Setting,
    Settings,
    check_continues,
    flattened,
    group,
    setting,
    settings_in,
)
from rlhf_ext._settings._flags import add_flags, given_values
from rlhf_ext._settings._formats import FORMAT, migrated, removed_in_use
from rlhf_ext._settings._groups import (
    MOST_ROWS,
    MOST_WEIGHT,
    CommandSettings,
    ComputeSettings,
    PromptFormat,
    PromptSource,
    RewardSource,
    SamplingSettings,
    lora_rank_setting,
    prompt_column_setting,
    reward_weights_setting,
)
from rlhf_ext._settings._presets import (
    BOOK_PRESETS,
    PRESETS,
    SUMMARY_PRESETS,
    adapter_defaults,
    task_of,
)
from rlhf_ext._settings._toml import NONE, from_toml, read_toml, to_toml
