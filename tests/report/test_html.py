import re

import pytest

from gradlint.report.formats import html
from tests.report.browser import CHROMIUM, title_after

# Uses the page as a person would, and leaves what it saw in the title.
DRIVER = """<script>
const look = () => ({
  rows: [...document.querySelectorAll("#cases tbody tr")].map((row) => row.cells[1].firstChild.data),
  findings: document.querySelectorAll("article:not([hidden])").length,
  marks: [...document.querySelectorAll("#plots svg")].map((svg) => [...svg.querySelectorAll("circle")].map(
    (mark) => [mark.cx.baseVal.value, mark.cy.baseVal.value]).sort((a, b) => a[0] - b[0])),
});
const enter = (name, value) => {
  const field = document.querySelector(`[name=${name}]`);
  field.value = value;
  field.dispatchEvent(new Event("input", { bubbles: true }));
  return look();
};
const click = (selector) => (document.querySelector(selector).click(), look());
document.title = JSON.stringify({
  start: look(), more: click("#more"), cell: click('[data-probe="roi_align"][data-dtype="float32"]'),
  status: enter("status", "pass"), cleared: click("#clear"), search: enter("text", "ONERROR"),
  images: document.images.length,
});
</script>"""


def test_the_page_loads_nothing_else(mixed):
    page = html.render(mixed)
    assert not re.search(r"\b(src|href)=|url\(|@import", page)
    assert "default-src 'none'" in page


def test_a_cell_that_was_mostly_skipped_is_not_green(report, result):
    assert ">skip 2/3<" in html.render(report(result(), result(status="skip"), result(status="skip")))


def test_users_text_is_escaped(hostile):
    page = html.render(hostile)
    assert "<img" not in page and page.count("</script>") == 2


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
def test_filters_and_plots_work_in_a_browser(report, result, hostile, tmp_path):
    sweep = [
        result("roi_align", status, conditions=(f"rois={rois}",), params={"rois": rois}, tensor={"ratio": ratio})
        for rois, ratio, status in ((1, 1.0, "pass"), (8, 2.4, "fail"), (64, 12.7, "fail"), (512, 98.3, "fail"))
    ]
    passes = [result("linear", conditions=(f"rows={rows}",)) for rows in range(150)]
    seen = title_after(html.render(report(*sweep, *passes, *hostile.results)) + DRIVER, tmp_path)

    steps = ("start", "more", "cell", "status", "cleared", "search")
    assert [len(seen[step]["rows"]) for step in steps] == [100, 156, 4, 1, 100, 2]
    assert [seen[step]["findings"] for step in steps] == [2, 2, 1, 0, 2, 1]
    ratios, errors = seen["cell"]["marks"]
    heights = [height for _, height in ratios]
    assert len(errors) == len(set(heights)) == 4 and heights == sorted(heights, reverse=True)
    assert seen["images"] == 0 and "<img src=x" in seen["search"]["rows"][0]
