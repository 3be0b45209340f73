import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpkern.cli.train import command
from hpkern.recipes import RECIPES
from hpkern.recipes.stain_study.settings import Settings as Study
from hpkern.recipes.transfer.settings import Settings as Transfer
from tests.recipes.toy import train as toy
from tests.recipes.toy.settings import Settings


@pytest.fixture
def parse(monkeypatch):
    monkeypatch.setattr(toy, "train", lambda settings, out: seen.append(settings))
    seen = []

    def parsed(line):
        command("tests.recipes.toy").main(["--out", "run", *line.split()], standalone_mode=False)
        return seen.pop()

    return parsed


def test_flags_override_the_file_which_overrides_the_preset(parse, tmp_path):
    config = tmp_path / "settings.yaml"
    config.write_text("preset: quick\nrate: 1e-4\nbatch_size: 2\nseed: 5\n")
    settings = parse(f"--config {config} --seed 0 --no-dropout --arms b,a --arms b")
    assert settings == Settings(steps=6, rate=1e-4, batch_size=2, dropout=False, arms=("b", "a"))
    assert parse("") == Settings()


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfBatch-Size: 2\r\n\r\narms: [b]\r\n",
        "# notes\nbatch_size: '2'\narms:\n- b\n".encode("utf-16"),
        b'{"batch_size": 2.0, "arms": "b"}',
    ],
)
def test_yaml_as_people_save_it(content, tmp_path):
    (tmp_path / "a.yaml").write_bytes(content)
    assert Settings.combine(config=tmp_path / "a.yaml") == Settings(batch_size=2, arms=("b",))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("stepz: 3", "no setting stepz"),
        ("steps: 0", "steps: .*greater than 0, got '0'"),
        ("rate: 0,5", "rate: .*number, got '0,5'"),
        ("rate: nan", "rate: .*finite"),
        ("arms: a,c", "arms: .*'a' or 'b', got 'c'"),
        ("steps: 3\nSteps: 4", "steps more than once"),
        ("steps=3", "setting: value"),
        ("steps:\n\t3", "cannot read .*a.yaml"),
        ("preset: fast", "one of quick, got 'fast'"),
    ],
)
def test_a_bad_setting_is_named(content, message, tmp_path):
    (tmp_path / "a.yaml").write_text(content)
    with pytest.raises(ValueError, match=message):
        Settings.combine(config=tmp_path / "a.yaml")


WORDS = ["010", "0x10", "1_000", "1e3", "1.50", "1:30", "yes", "No", "off", "2024-01-01", ".inf"]
WORDS_OF_TEXT = [*WORDS, "null", "~", "01"]


def outcome(settings, **arguments):
    try:
        return settings.combine(**arguments)
    except ValueError as error:
        return str(error)


@pytest.mark.parametrize(
    ("name", "words"),
    [*((name, WORDS) for name in ("seed", "momentum", "image_level")), ("positive", WORDS_OF_TEXT)],
)
def test_a_value_means_what_the_same_text_means_as_a_flag(name, words, tmp_path):
    for word in words:
        (tmp_path / "a.yaml").write_text(f"{name}: {word}")
        assert outcome(Transfer, config=tmp_path / "a.yaml") == outcome(Transfer, **{name: word})


@given(st.lists(st.sampled_from(WORDS_OF_TEXT), min_size=1, unique=True))
def test_the_items_of_a_list_stay_text(tmp_path, words):
    (tmp_path / "a.yaml").write_text(f"train-sites: [{', '.join(words)}]")
    assert Study.combine(config=tmp_path / "a.yaml").train_sites == tuple(words)


def test_an_empty_value_or_a_null_number_leaves_a_setting_unset(tmp_path):
    (tmp_path / "a.yaml").write_text("preset: quick\nrates: null\npositive:\n")
    settings = Transfer.combine(config=tmp_path / "a.yaml")
    assert settings.rates is settings.positive is None


@pytest.mark.parametrize("recipe", RECIPES)
def test_help_spells_each_preset_as_flags_that_mean_the_same(recipe, monkeypatch):
    package = f"hpkern.recipes.{recipe.replace('-', '_')}"
    seen, train = [], command(package)
    monkeypatch.setattr(f"{package}.train.train", lambda settings, out: seen.append(settings))
    (option,) = [each for each in train.params if each.name == "preset"]
    spelt = dict(line.split(": ") for line in option.help.split("\n\n")[1:-1])
    assert "|".join(spelt) == option.metavar
    for preset, flags in spelt.items():
        for line in flags, f"--preset {preset}":
            train.main(["--out", "run", *line.split()], standalone_mode=False)
        assert seen.pop() == seen.pop()
