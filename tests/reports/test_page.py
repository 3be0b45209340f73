import numpy as np
from matplotlib.figure import Figure

from hpkern.reports import page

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
