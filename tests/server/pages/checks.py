"""What every page must pass in a browser.

problems = watch(page)          # before the first page.goto
page.goto(url)
check_page(page)                # axe in light and dark, and no sideways scroll on a phone
assert problems == []           # no CSP violation, no script error
"""

from pathlib import Path

from tests.harness import needs

AXE = Path(__file__).parents[3] / "node_modules/axe-core/axe.min.js"
PHONE = {"width": 375, "height": 740}


def watch(page):
    """A list that collects the page's CSP violations and uncaught script errors."""
    problems = []
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
    return problems


def serious_findings(page):
    if not AXE.exists():
        needs.missing("needs axe-core: run `npm ci`")
    # Evaluated through the debugger, so the page's policy stays on.
    page.evaluate(f"() => {{ if (!window.axe) {{ {AXE.read_text()} }} }}")
    found = page.evaluate("axe.run({resultTypes: ['violations'], preload: false}).then(r => r.violations)")
    return [
        f"{violation['id']}: {node['html'][:200]}: {node['failureSummary']}"
        for violation in found
        if violation["impact"] in ("serious", "critical")
        for node in violation["nodes"]
    ]


def check_page(page):
    """Checks the page as it stands in light, and then in dark at a phone's width."""
    size = page.viewport_size
    page.emulate_media(color_scheme="light")
    assert (found := serious_findings(page)) == [], f"{page.url}: {found}"
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size(PHONE)
    assert (found := serious_findings(page)) == [], f"{page.url}, dark on a phone: {found}"
    width = page.evaluate("document.documentElement.scrollWidth")
    assert width <= PHONE["width"], f"{page.url} is {width} px wide on a phone"
    page.set_viewport_size(size)
    page.emulate_media(color_scheme="light")
