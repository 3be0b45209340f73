import torch

from hpkern.data.volumes.cache import CaseCache


def test_the_cache_is_bounded():
    calls = []

    def prepare(case):
        calls.append(case)
        return {"image": torch.full((100,), float(case))}

    prepared = CaseCache(range(5), prepare, cache_bytes=1000)
    assert [item["image"][0] for _ in range(2) for item in prepared] == [0, 1, 2, 3, 4] * 2
    assert calls == [0, 1, 2, 3, 4, 2, 3, 4]
