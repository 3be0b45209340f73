import importlib.metadata
import sys
import tomllib

import pytest
import typer
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import hpkern
from hpkern.cli import app, errors
from hpkern.data import images
from hpkern.recipes.segmentation import train as segmentation
from tests.commands import invoke
from tests.native_build import ROOT

JITTER = "stain jitter missing.png --out out"


def failing(error):
    def fail(*_):
        raise error

    return fail


def test_version():
    assert invoke("--version").stdout == f"hpkern {hpkern.__version__}\n"


@pytest.mark.parametrize("line", [f"--debug {JITTER}", f"{JITTER} --debug"])
def test_debug_lets_the_traceback_through(line):
    assert invoke(JITTER).stderr == "Error: missing.png: No such file or directory\n"
    with pytest.raises(FileNotFoundError):
        invoke(line)


def test_an_error_without_a_message_is_named(monkeypatch):
    monkeypatch.setattr(images, "find_images", failing(MemoryError))
    assert invoke(JITTER).stderr == "Error: MemoryError\n"


def test_ctrl_c_says_how_to_go_on(monkeypatch, tmp_path):
    monkeypatch.setattr(images, "find_images", failing(KeyboardInterrupt))
    monkeypatch.setattr(segmentation, "train", failing(KeyboardInterrupt))
    applying, training = invoke(JITTER), invoke("train segmentation --out", tmp_path)
    assert applying.exit_code == training.exit_code == 130
    assert applying.stderr.startswith("Stopped. Repeat the command to start again")
    assert training.stderr == f"Stopped. Repeat the command to resume the run in {tmp_path}.\n"


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic", None)
    monkeypatch.delitem(sys.modules, "hpkern.recipes.segmentation.settings")
    result = invoke("train segmentation --out run")
    assert result.exit_code == 1 and "pydantic is not installed" in result.stderr
    assert 'pip install ".[recipes]"' in result.stderr


def test_each_extra_lists_the_modules_that_it_installs():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert errors.EXTRAS.keys() == extras.keys() - {"dev", "peers"}
    providers = importlib.metadata.packages_distributions()
    installed = {canonicalize_name(name) for names in providers.values() for name in names}
    for extra, modules in errors.EXTRAS.items():
        needed = {canonicalize_name(Requirement(each).name) for each in extras[extra]}
        listed = {canonicalize_name(name) for each in modules for name in providers.get(each, ())}
        assert needed & installed <= listed


def test_every_option_has_help_in_whole_sentences():
    def check(command):
        for parameter in command.params:
            assert parameter.help and parameter.help.endswith("."), (command.name, parameter.name)
        for name in command.list_commands(None) if hasattr(command, "list_commands") else ():
            check(command.get_command(None, name))

    check(typer.main.get_command(app))
