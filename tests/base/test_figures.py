import io

import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from matplotlib.figure import Figure

from rlcore._base import figures


@pytest.fixture
def installed(monkeypatch):
    """Matplotlib's list of fonts, with only its own at first."""
    manager = font_manager.fontManager
    monkeypatch.setattr(manager, "ttflist", [f for f in manager.ttflist if "mpl-data" in f.fname])
    return manager


def font_with(characters, path):
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    pen.lineTo((400, 700))
    pen.lineTo((800, 0))
    pen.closePath()
    builder, glyphs = FontBuilder(1000), dict.fromkeys([".notdef", "shape"], pen.glyph())
    builder.setupGlyphOrder(list(glyphs))
    builder.setupCharacterMap(dict.fromkeys(map(ord, characters), "shape"))
    builder.setupGlyf(glyphs)
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (900, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": path.stem, "styleName": "Regular"})
    builder.setupOS2(usWeightClass=400)
    builder.setupPost()
    builder.save(path)
    return str(path)


def titled(title):
    figure = Figure()
    figure.add_subplot().set_title(title)
    return figure


def test_a_script_that_the_usual_font_lacks_falls_back_to_an_installed_one(installed, tmp_path):
    for characters, name in ("温度", "Noto Sans CJK JP"), ("ก", "Noto Sans Thai"):
        installed.addfont(font_with(characters, tmp_path / f"{name}.ttf"))
    figure, advice = titled("温度 ก °C"), []
    figures.render(figure, io.BytesIO(), "png", advice.append)
    assert advice == []
    assert figure.axes[0].title.get_fontfamily()[1:] == ["Noto Sans CJK JP", "Noto Sans Thai"]


def test_with_no_such_font_it_says_once_which_to_install(installed):
    advice = []
    figures.render(titled("Température, Δ and Ж"), io.BytesIO(), "svg", advice.append)
    assert advice == []
    figures.render(titled("温度 °C"), io.BytesIO(), "svg", advice.append)
    assert len(advice) == 1 and "fonts-noto-cjk" in advice[0]
