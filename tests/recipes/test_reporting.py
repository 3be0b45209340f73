import numpy as np
from matplotlib.figure import Figure

from hpkern.recipes.reporting import page, trainings

NAME = "<b>$\\nope$ [red]"


def test_text_stays_text(capsys):
    with page.plain_text():
        figure = Figure()
        figure.suptitle(NAME)
        table = page.Table([NAME], [[NAME], [0.12345], [float("nan")]], NAME)
        gallery = page.Gallery([(np.zeros((4, 4, 3), np.uint8), NAME)], NAME)
        section = page.Section(NAME, [NAME, table, page.Plot(figure, NAME), gallery])
        html = page.render(NAME, [section])
    assert "<b>" not in html and html.count("&lt;b&gt;") == 12
    assert html.count('src="data:image/') == html.count("src=") == 2
    assert "<td>0.123</td>" in html and "<td>n/a</td>" in html
    page.show(section)
    assert capsys.readouterr().out.count(NAME) == 4


def test_a_small_validation_error_keeps_its_digits():
    record = {"steps": 1, "best_step": 1, "seconds_per_step": 1, "loading_share": 0}
    record |= {"best_error": 0.0001234, "history": [], "validation": []}
    table = trainings.sections({"a": record}, {})[0].blocks[1]
    assert "0.0001234" in map(page.cell, table.rows[0])
