"""Writes the tables of docs/settings.md from the settings' own fields."""

import re
from pathlib import Path

from rlhf_ext._cli._evaluate import EvaluateSettings
from rlhf_ext._cli._sft import SftSettings
from rlhf_ext._cli._train import TrainSettings
from rlhf_ext._cli._train_reward import TrainRewardSettings
from rlhf_ext._settings import Setting, settings_in

PAGE = Path(__file__).parent.parent / "docs" / "settings.md"
COMMANDS = (TrainSettings, TrainRewardSettings, SftSettings, EvaluateSettings)
_BLOCK = re.compile(r"(<!-- settings: .*? -->\n).*?(<!-- end -->)", re.DOTALL)


def _default(setting: Setting) -> str:
    value = setting.default
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, str | tuple):
        return " ".join(f"`{text}`" for text in ([value] if setting.kind is str else value) if text)
    return "" if value is None else f"{value:g}"


def _row(setting: Setting, only: list[str]) -> str:
    notes = [setting.help[0].upper() + setting.help[1:]]
    if setting.choices:
        notes.append("Choices: " + ", ".join(f"`{choice}`" for choice in setting.choices))
    if only:
        notes.append("In " + ", ".join(only))
    name = f"`{setting.name}`" + " †" * setting.may_change
    return f"| {name} | {_default(setting)} | {'. '.join(notes)}. |"


def tables() -> str:
    """A table for each group of settings, with the commands that have them."""
    sections: dict[str, dict[Setting, list[str]]] = {}
    for kind in COMMANDS:
        for setting in settings_in(kind).values():
            users = sections.setdefault(setting.section, {}).setdefault(setting, [])
            users.append(f"`{kind.command}`")
    parts = []
    for title, settings in sections.items():
        everyone = list(dict.fromkeys(user for users in settings.values() for user in users))
        rows = (_row(setting, users * (users != everyone)) for setting, users in settings.items())
        heading = f"## {title}\n\nIn {', '.join(everyone)}.\n\n| setting | default | meaning |"
        parts.append("\n".join([heading, "|---|---|---|", *rows]))
    return "\n\n".join(parts)


def rewritten(page: str) -> str:
    """The page with its tables brought up to date."""
    return _BLOCK.sub(lambda found: f"{found[1]}{tables()}\n{found[2]}", page)


if __name__ == "__main__":
    PAGE.write_text(rewritten(PAGE.read_text("utf-8")), "utf-8")
