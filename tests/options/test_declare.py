import json
from dataclasses import dataclass
from typing import Annotated

import pytest
import typer

from vlmbatch import UsageError, tasks
from vlmbatch.api.keywords import takes
from vlmbatch.cli import app, config
from vlmbatch.cli.command import command
from vlmbatch.cli.tasks import JobFlags, _run
from vlmbatch.options.declare import Setting
from vlmbatch.options.tasks import CaptionOptions
from vlmbatch.tasks.caption import Caption


@dataclass(frozen=True)
class ShoutingOptions(CaptionOptions):
    volume: Annotated[int, Setting("How loud a caption is.", "N", least=1, most=11)] = 3


class Shouting(ShoutingOptions, Caption):
    pass


@pytest.fixture
def shout(desk, monkeypatch):
    """The caption command, had its task declared one more setting."""

    def caption(options: ShoutingOptions, flags: JobFlags) -> None:
        _run("caption", options, flags)

    desk.photos(2)
    assert desk("caption", "photos", "-o", "older.jsonl").code == 0
    monkeypatch.setattr(config, "COMMAND_OPTIONS", dict(config.COMMAND_OPTIONS))
    program = typer.Typer(rich_markup_mode=None)
    program.callback()(lambda: None)
    program.command()(command(caption))
    original = app.root()
    (root := typer.main.get_command(program)).commands["status"] = original.commands["status"]
    monkeypatch.setattr(app, "root", lambda: root)
    monkeypatch.setattr(tasks, "task_class", lambda name: Shouting)
    return lambda *flags: desk("caption", "photos", *flags)


def test_one_declaration_gives_a_flag_a_variable_a_config_key_and_a_record(desk, shout, monkeypatch):
    def recorded(*flags):
        shout("-o", "out.jsonl", "--overwrite", *flags)
        return json.loads(desk("status", "out.jsonl", "--json").out)["settings"]["volume"]

    assert "How loud a caption is. Default: 3." in shout("--help").out
    assert recorded() == 3
    assert recorded("--config", desk.write("c.toml", "volume = 5")) == 5
    monkeypatch.setenv("VLMBATCH_VOLUME", "6")
    assert recorded("--config", "c.toml") == 6
    assert recorded("--volume", 7) == 7
    assert "volume was 7 and is now 8" in shout("-o", "out.jsonl", "--volume", 8).err
    assert "--volume must be a whole number from 1 to 11" in shout("--volume", 12).err


def test_an_output_from_before_a_setting_has_its_default(shout):
    assert shout("-o", "older.jsonl").code == 0
    assert "volume was 3 and is now 4" in shout("-o", "older.jsonl", "--volume", 4).err


def test_one_declaration_gives_a_keyword():
    @takes(Shouting)
    def caption(**options):
        return Shouting.pick(options)

    assert caption(volume=9).settings()["volume"] == 9
    with pytest.raises(UsageError, match=r"^volume must be"):
        caption(volume=0)
    with pytest.raises(TypeError, match="loudness"):
        caption(loudness=1)
