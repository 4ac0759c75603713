"""HTML elements of the report.

All text is escaped here, and the page can neither load resources nor run scripts.
"""

import re
from base64 import b64encode
from collections.abc import Collection, Iterable, Sequence
from html import escape
from typing import NamedTuple

CONTENT_SECURITY_POLICY = (
    "default-src 'none'; img-src data:; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"
)
STYLESHEET = """
* { box-sizing: border-box; print-color-adjust: exact; -webkit-print-color-adjust: exact }
body { font: 15px/1.5 system-ui, sans-serif; color: #1d2429; background: white; max-width: 62rem;
       margin: 2.5rem auto; padding: 0 1.2rem; overflow-wrap: anywhere }
h1 { font-size: 1.9em; line-height: 1.2; margin: 0 }
h1 + p { color: #55606a; margin: 0.3em 0 1.3em }
h2 { font-size: 1.3em; border-bottom: 1px solid #c9d0d6; margin: 1.9em 0 0.7em; break-after: avoid }
h3 { font-size: 1em; margin: 1.3em 0 0.3em; break-after: avoid }
p { margin: 0.6em 0 }
.verdict { border-left: 6px solid #6b7680; background: #f1f3f5; padding: 0.5em 1em; margin: 0.7em 0;
           break-inside: avoid }
.verdict p { margin: 0.25em 0 }
.verdict p:first-child { font-size: 1.2em }
.pass { border-color: #22793f; background: #eaf5ed }
.fail { border-color: #b3261e; background: #fbeceb }
.untested { border-color: #b27400; background: #fdf4e0 }
.wide { overflow-x: auto; margin: 0.7em 0 }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: 0.2em 0.5em; border-bottom: 1px solid #e4e8eb }
th { font-weight: 600; overflow-wrap: normal }
tr { break-inside: avoid }
thead th { border-bottom: 1.5px solid #6b7680; vertical-align: bottom }
.wide table { font-size: 0.92em }
.wide td { overflow-wrap: break-word; max-width: 16em }
.wide .number { text-align: right }
td.number { white-space: nowrap }
.number + :not(.number) { padding-left: 1.5em }
.marked td { background: #fbeceb; font-weight: 600 }
.facts { break-inside: avoid }
.facts th { width: 24%; color: #55606a }
.figures { display: grid; gap: 0.8em 1.8em; margin: 1em 0; grid-template-columns: minmax(0, 1fr) }
.narrow { grid-template-columns: repeat(auto-fill, minmax(min(20rem, 100%), 1fr)) }
figure { margin: 0; break-inside: avoid }
figcaption { font-size: 0.9em; color: #3f4952 }
img { display: block; max-width: 100%; max-height: 46rem; margin: 0 auto 0.3em }
.narrow img { max-height: 24rem }
@page { margin: 16mm 15mm;
        @bottom-right { content: counter(page) " / " counter(pages); font: 8pt sans-serif } }
@media print { body { font-size: 9.5pt; margin: 0; padding: 0; max-width: none }
               .wide { overflow: visible } img { max-height: 125mm } .narrow img { max-height: 75mm } }
"""
# Control characters, bidirectional overrides, and the surrogates that stand for undecodable bytes in file
# names.
UNPRINTABLE_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class CaptionedImage(NamedTuple):
    """A PNG image with its title and caption."""

    title: str
    caption: str
    png: bytes


def render_page(title: str, subtitle: str, introduction: str, sections: dict[str, str]) -> str:
    """Return the HTML document. `title` and `subtitle` are plain text.

    `introduction` and the values of `sections`, whose keys are headings, are HTML from this module's
    functions. Empty sections are omitted.
    """
    body = "\n".join(
        f"<h2>{_escape_text(heading)}</h2>\n{content}" for heading, content in sections.items() if content
    )
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{CONTENT_SECURITY_POLICY}">
<title>{_escape_text(title)}</title>
<style>{STYLESHEET}</style>
</head>
<body>
<h1>{_escape_text(title)}</h1>
{render_paragraph(subtitle)}
{introduction}
{body}
</body>
</html>
"""


def render_subheading(text: str) -> str:
    """Return `text` as a third-level heading."""
    return f"<h3>{_escape_text(text)}</h3>"


def render_paragraph(*sentences: str) -> str:
    """Return the non-empty `sentences` as one paragraph, or "" if there are none."""
    return f"<p>{_escape_text(' '.join(filter(None, sentences)))}</p>" if any(sentences) else ""


def render_verdict(css_class: str, label: str, subject: str, lines: Iterable[str]) -> str:
    """Return a box with the heading "`label`: `subject`" and a paragraph for each of `lines`.

    `css_class` sets the colour, and is "pass", "fail", "untested" or "".
    """
    heading = f"<p><b>{_escape_text(label)}</b>: {_escape_text(subject)}</p>"
    return f'<div class="verdict {css_class}">{heading}{"".join(map(render_paragraph, lines))}</div>'


def render_properties(properties: Iterable[tuple[str, str]]) -> str:
    """Return a two-column table of `properties`, which are (label, text) pairs. Empty texts are omitted."""
    rows = (
        f"<tr><th>{_escape_text(label)}</th><td>{_escape_text(text)}</td></tr>"
        for label, text in properties
        if text
    )
    return f'<table class="facts">{"".join(rows)}</table>'


def render_table(
    headings: Sequence[str],
    rows: Iterable[Sequence[str]],
    numeric_columns: Collection[int],
    highlighted_rows: Collection[int] = (),
) -> str:
    """Return a table of `rows` under `headings`.

    `numeric_columns` has the indices of the columns to align right, and `highlighted_rows` those of the rows
    to highlight.
    """

    def render_row(tag: str, cells: Sequence[str], *, is_highlighted: bool = False) -> str:
        attributes = (' class="number"' * (index in numeric_columns) for index in range(len(cells)))
        inner = "".join(
            f"<{tag}{attribute}>{_escape_text(cell)}</{tag}>"
            for attribute, cell in zip(attributes, cells, strict=True)
        )
        return f'<tr class="marked">{inner}</tr>' if is_highlighted else f"<tr>{inner}</tr>"

    body = "\n".join(
        render_row("td", row, is_highlighted=index in highlighted_rows) for index, row in enumerate(rows)
    )
    head = render_row("th", headings)
    return f'<div class="wide"><table><thead>{head}</thead><tbody>{body}</tbody></table></div>'


def render_figures(images: Iterable[CaptionedImage], *, is_main: bool = False) -> str:
    """Return `images` side by side where they fit, or at full width if `is_main`."""
    elements = (
        f"<figure>{render_image(title, png)}"
        f"<figcaption><b>{_escape_text(title)}.</b> {_escape_text(caption)}</figcaption></figure>"
        for title, caption, png in images
    )
    return f'<div class="figures{" narrow" * (not is_main)}">{"".join(elements)}</div>'


def render_image(title: str, png: bytes) -> str:
    """Return an image element that embeds `png`, with `title` as its alternative text."""
    return f'<img alt="{_escape_text(title)}" src="data:image/png;base64,{b64encode(png).decode()}">'


def render_card(image: str, title: str, table: str, properties: Iterable[tuple[str, str]]) -> str:
    """Return a fragment for a notebook: the HTML `image` beside the text `title` and the HTML `table`.

    The (label, text) `properties` follow. Styles are inline, and colours are left to the notebook's theme.
    """
    cells = "".join(
        f"<b>{_escape_text(label)}</b><span>{_escape_text(text)}</span>" for label, text in properties
    )
    return (
        '<div style="display: flex; flex-wrap: wrap; gap: 1em; align-items: flex-start">'
        f'<div>{image}</div><div style="flex: 1 1 24em; min-width: 0"><b>{_escape_text(title)}</b>'
        f'<div style="overflow-x: auto; white-space: nowrap; margin: 0.5em 0">{table}</div>'
        f'<div style="display: grid; grid-template-columns: auto 1fr; gap: 0.2em 1em">{cells}</div>'
        "</div></div>"
    )


def _escape_text(text: str) -> str:
    return escape(UNPRINTABLE_PATTERN.sub(" ", text))
