from hpkern.recipes.stain_study.ranking import global_ranks


def test_the_global_rank_is_the_mean_of_the_average_and_the_worst():
    ranks = global_ranks([[0.9, 0.9, 0.9, 0.5], [0.8, 0.8, 0.8, 0.8], [0.7, 0.8, 0.6, 0.9]])
    assert ranks == [
        {"average": 1.5, "worst": 3, "overall": 2.25},
        {"average": 2.125, "worst": 2.5, "overall": 2.3125},
        {"average": 2.375, "worst": 3, "overall": 2.6875},
    ]
