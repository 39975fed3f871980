import json
import re
from html.parser import HTMLParser
from pathlib import Path

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calrt_async import InputError
from calrt_async.bench.html import render_html
from calrt_async.bench.pages import report_page
from calrt_async.bench.report import read_report
from calrt_async.bench.text import figure, printable

# Every release must open this file. Never change it; a new version gets a file of its own.
VERSION_1 = Path(__file__).with_name("report_v1.json")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def edited(tmp_path, **changes):
    path = tmp_path / "report.json"
    path.write_text(json.dumps(json.loads(VERSION_1.read_text()) | changes))
    return path


def test_version_1_still_opens():
    report = read_report(VERSION_1)
    host, fpga, refused = report.results
    assert (report.model, report.reference) == ("example.onnx", "xg:0")
    assert report.inputs[0].shape == (1, 1, 8, 8)
    assert host.scenarios[0].latency.p99 == 0.004
    assert (fpga.error.relative, fpga.scenarios[0].modelled) == (0.02, 0.0005)
    assert host.scenarios[2].unfinished == 7
    assert refused.failure == "the model does not fit"


def test_what_is_written_keeps_every_field_of_version_1():
    def covers(new, old):
        if isinstance(old, dict):
            return all(key in new and covers(new[key], old[key]) for key in old)
        if isinstance(old, list):
            return len(new) == len(old) and all(map(covers, new, old))
        return new == old

    assert covers(read_report(VERSION_1).to_document(), json.loads(VERSION_1.read_text()))


def test_fields_of_later_releases_are_ignored(tmp_path):
    assert read_report(edited(tmp_path, watts=3)) == read_report(VERSION_1)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"version": 2}, "version 2"),
        ({"format": "other"}, "not a report"),
        ({"results": [{"device": "xg:0"}]}, r"damaged.*results\[0\]"),
        ({"duration": "long"}, "damaged.*duration"),
        ({"duration": "nan"}, "damaged.*duration"),
        ({"duration": float("nan")}, "not a finite number"),
        ({"duration": 1e308}, "damaged.*duration"),
        ({"input_count": 10**400}, "damaged.*input_count"),
        ({"input_count": 1.5}, "damaged.*input_count"),
        ({"model": None}, "damaged.*model"),
        ({"gate": [{"device": "xg:0", "passed": "false", "text": ""}]}, "damaged.*passed"),
        ({"settings": {"a": {"b": json.loads("[" * 99 + "]" * 99)}}}, "damaged.*settings"),
    ],
)
def test_a_file_that_is_no_report_is_refused(tmp_path, changes, words):
    with pytest.raises(InputError, match=words):
        read_report(edited(tmp_path, **changes))


def test_only_an_error_may_be_of_any_size(tmp_path):
    result = {"device": "xg:0", "simulated": False, "precision": "", "error": {"relative": 1e300}}
    path = edited(tmp_path, results=[result], settings={"a": {"b": 1e300}})
    assert read_report(path).results[0].error.relative == 1e300
    path.write_text(path.read_text().replace('"b": 1e+300', '"b": 1e999'))
    with pytest.raises(InputError, match="not a finite number"):
        read_report(path)


def test_html_is_self_contained_and_its_bars_are_to_scale():
    html = render_html(report_page(read_report(VERSION_1)))
    page = Page(html)
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)
    assert "url(" not in html
    assert "the model does not fit" in page.text
    # The first chart: p50, p90 and p99 are 1, 2 and 4 ms on one device, and twice that on the next.
    widths = [float(width) for width in re.findall(r'style="width: ([\d.]+)%', html)]
    assert widths[:6] == [12.5, 12.5, 25, 25, 25, 50]


def test_names_stay_text_in_html():
    name = '</title><script>alert(1)</script>"[red]\x1b'
    report = read_report(VERSION_1)
    renamed = attrs.evolve(
        report,
        model=name,
        reference=name,
        settings={name: {name: name}},
        inputs=[attrs.evolve(report.inputs[0], name=name)],
        results=[attrs.evolve(result, device=name, failure=name) for result in report.results],
    )
    page = Page(render_html(report_page(renamed)))
    assert (
        page.tags
        == Page(render_html(report_page(attrs.evolve(report, settings={"a": {"b": 1}})))).tags
    )
    assert '<script>alert(1)</script>"[red]\\x1b' in page.text


@given(st.text(st.characters()))
def test_printable_text_has_no_control_character_and_keeps_the_rest(text):
    assert printable(text).isprintable()
    assert (printable(text) == text) == text.isprintable()


@pytest.mark.parametrize(
    ("value", "text"),
    [(None, "-"), (0, "0"), (0.01234, "0.012"), (1.234, "1.23"), (12345.6, "12,346")],
)
def test_figures(value, text):
    assert figure(value) == text
