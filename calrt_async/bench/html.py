"""A report as one HTML file, with no script and nothing to fetch."""

import jinja2

from calrt_async.bench.pages import Page
from calrt_async.bench.text import printable


def render_html(page: Page) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("calrt_async.bench", "."),
        autoescape=True,
        # Markup is what the template's own macros return; all other text is the report's.
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html.jinja").render(page=page)
