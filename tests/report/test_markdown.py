import re

from markdown_it import MarkdownIt

from gradlint.report.formats import markdown


def rendered(report):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown.render(report))


def test_findings_skips_and_passes_are_all_there(mixed):
    page = rendered(mixed)
    assert "<td>embedding/torch</td>\n<td>bfloat16, float16</td>\n<td>low-precision sum</td>" in page
    assert "<code>gradlint repro embedding/torch/bfloat16/rows=4096</code>" in page
    assert "torchvision is not installed" in page and "1 probe: linear" in page


def test_users_text_adds_no_element(hostile, mixed):
    def tags(report):
        return set(re.findall(r"<(\w+)", rendered(report)))

    assert tags(hostile) <= tags(mixed)
    assert rendered(hostile).count("<td>") == rendered(hostile).count("<th>")
    assert "<td>[bold]x[/] &lt;/script&gt;&lt;img src=x onerror=alert(1)&gt; *a* `b` [l](u) |" in rendered(hostile)


def test_it_fits_a_pull_request_comment(report, result):
    text = markdown.render(report(*(result(f"op_{n}", "fail", message="off. " * 40) for n in range(2000))))
    assert len(text) < 65_536 and "and 1,940 more" in text
