import json
from dataclasses import replace

import pytest
from selenium.webdriver import ActionChains, Keys

from benchmarks.screenshot import chromium, picture, prefer
from collage.cli.main import main
from collage.confirm.comparison import Entry
from collage.cost.timing import Ratio
from collage.plan.plan import Refusal
from collage.report.folds import MOST_PARTS
from tests.nets import Net, noise
from tests.report.plans import against_host, as_released, layers, plan_for, raced, unpriced
from tests.tools import program

HOSTILE = [
    "</script><script>document.title='run'</script>",
    "<img src=x onerror=\"document.title='run'\">",
    "<!--<script> &amp; $script ${data} `collage run`",
    "__proto__",
]
SCREENS = {"phone": (375, 667), "narrow": (880, 700), "wide": (1280, 720)}
# Whether a click on an element's middle would reach it: it is on screen, unclipped and uncovered.
IN_SIGHT = """
const { x, y, width, height } = arguments[0].getBoundingClientRect();
return arguments[0].contains(document.elementFromPoint(x + width / 2, y + height / 2));
"""


@pytest.fixture(scope="module")
def browser():
    program("chromium"), program("chromedriver")
    with chromium() as session:
        yield session


@pytest.fixture
def show(browser, tmp_path):
    """Opens a plan's page and gives a function that finds elements. The console must stay empty."""

    def opened(document):
        plan, page = tmp_path / "plan.json", tmp_path / "report.html"
        plan.write_text(json.dumps(document if isinstance(document, dict) else document.to_json()))
        assert main(["explain", str(plan), "--html", str(page)]) == 0
        browser.get(page.as_uri())
        return lambda selector: browser.find_elements("css selector", selector)

    yield opened
    assert browser.get_log("browser") == []


@pytest.fixture(params=SCREENS)
def in_sight(request, browser):
    """Gives the browser each size of screen, and tells whether an element can be seen on it."""
    width, height = SCREENS[request.param]
    metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    yield lambda element: browser.execute_script(IN_SIGHT, element)
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def press(browser, key):
    ActionChains(browser, duration=0).send_keys(key).perform()


def branches():
    """A fold of blocks that are laid out wide, with nothing in the middle of their first rows."""
    net = Net()
    x = net.Exp(net.input("x", noise(4)), out="stem")
    for _ in range(2):
        left, right = (net.Tanh(net.Abs(net.Relu(x))), net.Neg(net.Sin(net.Cos(x))))
        x = net.Add(left, right)
    arms = [net.input(name, noise(4)) for name in "yz"]
    for ops in (["Relu", "Tanh", "Abs"] * 2, ["Neg", "Sin", "Cos"] * 2):
        arm = arms.pop(0)
        for op in ops:
            arm = getattr(net, op)(arm)
        arms.append(arm)
    return net.model(x, *arms)


def test_the_first_screen_says_it_in_words(show, browser, in_sight):
    find = show(replace(raced(plan_for()), notes=("The sample is a poor one.",)))
    speed, answers, step, note = parts = find("#summary dd, #notes p")
    assert "1.25x as fast as ONNX Runtime" in speed.text and "They match" in answers.text
    assert "collage.load" in step.text and "poor" in note.text and all(map(in_sight, parts))
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


def test_an_unsettled_race_and_the_mix_that_lost_are_shown(show):
    lost = Entry("plan 1", 0.044, 1e-6, speedup=Ratio(1.1, 1.05, 1.2))
    find = show(raced(plan_for(), against_host(1.02, 0.95, 1.1, mixes=[lost], host_error=0.06)))
    assert "not measurably faster" in (text := find("#summary")[0].text) and "6e-02" in text
    assert "0.95-1.10, which includes 1" in find("#figures")[0].text
    assert "plan 1, not kept 44.00 ms" in (text := find("#speed")[0].text) and "1.25x over" in text
    assert len(find(".whisker")) == 2 and "against itself 6.0e-02" in find("#accuracy")[0].text


def test_one_unpriced_region_leaves_the_timeline(show):
    plan = unpriced(plan_for(), "fast")
    nodes = (n._replace(host_cost=None) if n.name == "c" else n for n in plan.survey.nodes)
    find = show(replace(plan, survey=replace(plan.survey, nodes=tuple(nodes))))
    widths = [bar.rect["width"] for bar in find(".lane button")]
    assert [width / widths[1] for width in widths] == pytest.approx([10, 1, 10] * 2, rel=0.05)
    assert len(find(".unpriced")) == 2 and "about 42" in find("#timeline")[0].text


def test_the_answer_to_a_click_is_on_screen(show, browser, in_sight):
    find = show(plan_for())
    for selector, edge in ((".node", "end"), (".lane button", "end"), ("#regions td", "start")):
        target = find(selector)[0]
        browser.execute_script(f"arguments[0].scrollIntoView({{block: '{edge}'}})", target)
        target.click()
        assert in_sight(find("#details h3")[0]) and in_sight(find(".selected")[0]), selector
        browser.execute_script("arguments[0].scrollTop = 999", find("#details")[0])


def test_no_fold_opens_blank_or_without_the_focus(show, browser, in_sight):
    find = show(plan_for(branches()))
    browser.execute_script("arguments[0].scrollIntoView()", find("#panes")[0])
    assert any(map(in_sight, find(".box")))

    def has_focus():
        focused = browser.switch_to.active_element
        return focused in find(".node, .fold") and in_sight(focused)

    def explore():
        opened = 0
        for position in range(len(find(".fold"))):
            find(".fold")[position].send_keys(Keys.ENTER)
            assert has_focus()
            opened += 1 + explore()
            find("#trail button")[-2].send_keys(Keys.ENTER)
            assert has_focus() and browser.switch_to.active_element == find(".fold")[position]
        return opened

    assert explore() >= 6


def test_a_drag_that_starts_on_a_box_does_not_click_it(show, browser):
    find = show(plan_for(layers(3)))
    for _ in range(6):
        find("#zoom-in")[0].click()

    def drag(box, pixels):
        browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", box)
        mouse = ActionChains(browser, duration=0)
        mouse.click_and_hold(box).move_by_offset(0, pixels).release().perform()

    drag(find(".repeat")[0], 20)
    assert len(find("#trail button")) == 1
    press(browser, Keys.ENTER)
    assert len(find("#trail button")) == 2
    drag(find(".block")[0], 2)  # a shaky click
    assert len(find("#trail button")) == 3
    box = next(node for node in find(".node") if node not in find(".selected"))
    drag(box, 20)
    assert box not in find(".selected")
    drag(box, 2)
    assert box in find(".selected")


def test_selecting_a_name_in_the_table_does_not_leave_it(show, browser):
    find = show(plan_for(layers(1)))
    cell = find("#regions td:last-child")[0]
    browser.execute_script("arguments[0].scrollIntoView()", cell)
    top = browser.execute_script("return scrollY")
    mouse = ActionChains(browser, duration=0)
    mouse.move_to_element_with_offset(cell, 2 - cell.rect["width"] // 2, 0).click_and_hold()
    mouse.move_by_offset(40, 0).release().perform()
    assert browser.execute_script("return [`${getSelection()}`.length > 0, scrollY]") == [True, top]


def test_the_focus_can_be_seen_on_a_selected_node(show, browser):
    find = show(plan_for())
    find("#regions button")[0].send_keys(Keys.ENTER)
    assert browser.switch_to.active_element == find(".selected")[0]
    focused = find("#viewport")[0].screenshot_as_png
    browser.execute_script("document.activeElement.blur()")
    assert find("#viewport")[0].screenshot_as_png != focused


def test_the_page_has_every_part(show, browser):
    find = show(raced(plan_for()))
    assert "1.25x\nover ort, 95% interval 1.20-1.30" in find("#figures")[0].text
    assert "1.90-2.20" in find("#speed")[0].text and "no such op" in find("#speed")[0].text
    first, second = (whisker.rect for whisker in find(".whisker"))
    assert second["width"] == pytest.approx(3 * first["width"], abs=4) and second["x"] > first["x"]
    before, after = (
        [bar.rect["width"] for bar in find(f".lane:nth-of-type({n}) *")] for n in (1, 2)
    )
    assert sum(after) / sum(before) == pytest.approx(23.9 / 50, abs=0.01)
    assert "2.0e-06" in find("#accuracy")[0].text and "collage" in find("#machine")[0].text
    assert "picky" in find("#refused")[0].text and "2 tensors" in find("#cuts")[0].text
    assert (len(find(".node")), len(find(".edge"))) == (5, 4)
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert picture(browser, "graph").startswith(b"\x89PNG")


def test_a_click_shows_a_region_s_alternatives(show):
    find = show(plan_for())
    for selector in (".node", ".lane button", "#regions tbody tr:last-child"):
        find(".node")[-1].click()
        assert "Region 3" in find("#details")[0].text
        find(selector)[0].click()
        assert "Region 1" in (text := find("#details")[0].text) and "costs 20 there" in text
        assert len(find(".member")) == 2


def test_thousands_of_nodes_fold_and_can_be_found(show):
    find = show(plan_for(layers(500)))
    assert [box.text.split("\n")[0] for box in find(".box")] == ["Exp", "500 blocks of 5 nodes"]
    find(".repeat")[0].click()
    assert 2 < len(find(".fold")) <= MOST_PARTS
    find("#search")[0].send_keys("LAYER377/")
    assert "5 found" in find("#matches")[0].text and len(find(".fold:not(.dim)")) == 1
    find("#search")[0].send_keys(Keys.ENTER, Keys.ENTER)
    assert "/layer377/Tanh" in find(".selected")[0].text and "Block 378" in find("#trail")[0].text
    find("#trail button")[0].click()
    assert len(find(".box")) == 2


def test_the_graph_zooms_and_pans(show, browser):
    find = show(plan_for())

    def frame():
        return browser.execute_script("return arguments[0].getBoundingClientRect()", box)

    box = find(".node")[0]
    width = frame()["width"]
    for _ in range(4):
        find("#zoom-in")[0].click()
    assert frame()["width"] == pytest.approx(width * 1.25**4, abs=1)
    ActionChains(browser).move_to_element_with_offset(find("#viewport")[0], -350, 0).perform()
    top = frame()["top"]
    ActionChains(browser).click_and_hold().move_by_offset(0, 50).release().perform()
    assert frame()["top"] == pytest.approx(top + 50, abs=2)
    find("#zoom-fit")[0].click()
    assert frame()["width"] == pytest.approx(width, abs=1)


def test_backends_differ_without_colour_in_light_and_dark(show, browser):
    find = show(plan_for())
    patterns = {i.value_of_css_property("background-image") for i in find(".legend i")}
    assert len(patterns) == 3
    assert [box.text.split("\n")[1] for box in find(".node")] == ["fast"] * 2 + ["slow"] + [
        "ort"
    ] * 2

    def is_dark():
        colour = find("body")[0].value_of_css_property("background-color")
        return int(colour.split(",")[1]) < 128

    for scheme in ("dark", "light"):
        prefer(browser, scheme)
        assert is_dark() == (scheme == "dark")
    find("#theme")[0].click()
    assert is_dark()


def test_names_stay_text(show, browser):
    net = Net()
    x = net.input("x", noise(4))
    for name in (*HOSTILE, "turn\u202eback\x00"):
        x = net.Relu(x, out=name)
    plan = plan_for(net.model(x))
    refused = tuple(Refusal(name, (name,), name) for name in HOSTILE)
    find = show(replace(plan, refused=refused, notes=tuple(HOSTILE[:2])))
    for box, name in zip(find(".node"), (*HOSTILE, r"turn\u202eback\x00"), strict=True):
        box.click()
        assert name in find("#details")[0].text
    assert all(name in find("#refused")[0].text for name in HOSTILE)
    assert (browser.title, find("img"), len(find("script"))) == ("plan.json: Collage report", [], 2)


@pytest.mark.parametrize("regions", [slice(None), slice(0)])
def test_a_plan_of_the_first_release_shows_what_it_can(show, regions):
    document = as_released(plan_for())
    find = show(document | {"regions": document["regions"][regions]})
    assert "no survey" in find("#notes")[0].text and "No race" in find("#speed")[0].text
    assert len(find(".node")) == len("abcde"[regions])
