import re

import pytest
import timm

import hpkern
from benchmarks import stored
from hpkern.data import slides
from tests.native_build import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create = timm.create_model  # the tests download nothing
    monkeypatch.setattr(
        timm,
        "create_model",
        lambda name, **options: create(name, **options | {"pretrained": False}),
    )
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    names = {}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), names)


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: \S+\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    public = {*hpkern.__all__, *hpkern.functional.__all__, *hpkern.stain.__all__}
    public |= {*hpkern.registration.__all__, *slides.__all__}
    assert set(listed) == public - {"functional", "reference", "registration", "stain"}


def test_the_speed_page_shows_the_stored_figures():
    assert stored.PAGE.read_text() == stored.page(), "run python -m benchmarks.stored"
