import errno
import os
import signal
from pathlib import Path

import pytest

from hpkern._files import Outputs, WriteError
from tests.commands import python


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def text(content):
    return lambda draft: draft.write_text(content)


def listing(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


A, B = Path("a.txt"), Path("b.txt")


def test_nothing_is_made_until_a_result_is_written():
    target = Path("new/folder/a.txt")
    outputs = Outputs([target])
    assert listing() == []
    outputs.write(target, text("ours"))
    assert listing(target.parent) == ["a.txt"] and target.read_text() == "ours"


def test_an_earlier_result_is_replaced_only_on_request():
    A.write_text("earlier")
    with pytest.raises(FileExistsError, match="--overwrite"):
        Outputs([B, A])
    Outputs([A], overwrite=True).write(A, text("ours"))
    assert A.read_text() == "ours"


@pytest.mark.parametrize("given", ["data/a.txt", "data"])
@pytest.mark.parametrize("name", ["data/a.txt", "data/../data/a.txt", "link/a.txt", "soft"])
def test_an_input_is_never_a_target_under_any_name(name, given):
    Path("data").mkdir()
    Path("data/a.txt").touch()
    Path("link").symlink_to("data")
    Path("soft").symlink_to("data/a.txt")
    with pytest.raises(FileExistsError, match="one of the inputs"):
        Outputs([Path(name)], inputs=[Path(given)], overwrite=True)


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (["a.txt/b/c"], "a.txt must be a folder"),
        (["."], "got the folder"),
        (["x", "y/../x"], "own"),
    ],
)
def test_a_target_that_cannot_be_written_is_refused_at_once(targets, message):
    A.touch()
    with pytest.raises((OSError, ValueError), match=message):
        Outputs(map(Path, targets), overwrite=True)


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_a_result_that_appeared_meanwhile_is_kept(has_hard_links, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "no hard links on this file system")

    if not has_hard_links:
        monkeypatch.setattr(os, "link", refuse)
    outputs = Outputs([A, B])
    with pytest.raises(FileExistsError, match=r"b\.txt exists"):
        outputs.write_together({A: text("ours"), B: lambda _: B.write_text("theirs")})
    outputs.remove(B)
    assert listing() == ["b.txt"] and B.read_text() == "theirs"
    outputs.write(A, text("ours"))
    assert A.read_text() == "ours"


def test_a_full_disk_names_the_file_and_leaves_the_earlier_results():
    def fill(draft):
        draft.write_text("half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    A.write_text("earlier")
    with pytest.raises(WriteError, match=r"^cannot write b\.txt: No space left on device$"):
        Outputs([A, B], overwrite=True).write_together({A: text("ours"), B: fill})
    assert listing() == ["a.txt"] and A.read_text() == "earlier"


def test_the_draft_of_a_killed_command_is_cleared(tmp_path):
    program = (
        "import signal, sys; from pathlib import Path; from hpkern._files import Outputs\n"
        "target = Path(sys.argv[1])\n"
        "Outputs([target]).write(target, lambda _: signal.raise_signal(signal.SIGKILL))"
    )
    assert python("-c", program, tmp_path / A).returncode == -signal.SIGKILL
    assert listing()
    Path(".draft-chapter1").mkdir()
    Outputs([B])
    assert listing() == [".draft-chapter1"]


def test_the_draft_of_a_running_command_is_left_alone():
    def save_while_another_starts(draft):
        draft.write_text("ours")
        Outputs([B])

    Outputs([A]).write(A, save_while_another_starts)
    assert listing() == ["a.txt"] and A.read_text() == "ours"
