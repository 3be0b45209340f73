import pytest
import torch

from hpkern import stain
from tests.released import modules, stored


@pytest.mark.parametrize("folder", **stored("normalizers/*/"))
def test_a_fitted_normalizer_gives_the_same_colours(folder):
    normalizer = stain.Normalizer.from_state_dict(torch.load(folder / "state.pt"))
    normalized = normalizer(torch.load(folder.parent / "tiles.pt"))
    torch.testing.assert_close(normalized, torch.load(folder / "expected.pt"), rtol=0, atol=1)


@pytest.mark.parametrize("folder", **stored("running-statistics/"))
def test_running_statistics_load_and_go_on_training(folder):
    network = modules.running_network()
    network.load_state_dict(torch.load(folder / "state.pt"))
    volume, expected = torch.load(folder / "expected.pt")
    results = modules.run_running_network(network, volume)
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("folder", **stored("programs/*/"))
def test_an_exported_program_gives_the_same_results(folder):
    writer = (folder.parents[1] / "torch-version").read_text().split(".")
    if torch.__version__ < (int(writer[0]), int(writer[1])):
        pytest.skip("PyTorch need not load the programs that a later version exported")
    inputs, expected = torch.load(folder / "expected.pt")
    results = modules.run_program(torch.export.load(folder / "program.pt2"), inputs)
    one_level_or_rounding = 1 if expected[0].dtype == torch.uint8 else 1e-4
    torch.testing.assert_close(results, expected, rtol=0, atol=one_level_or_rounding)
