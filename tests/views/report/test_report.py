"""`sysmon report`, rendered in a real browser."""

import json

import pytest
from selenium.webdriver import ActionChains

from sysmon import formatting
from tests.support.recording_generator import generate_recording
from tests.support.sandbox import wait_until

X_RANGES_SCRIPT = "[...document.querySelectorAll('.charts')].map(chart => chart.layout.xaxis.range)"
PLOT_DATA_SCRIPT = "document.querySelector('article script').textContent"


def open_report(sandbox, browser, *arguments, scheme="light"):
    page_path = sandbox.directory / "page.html"
    sandbox.run_sysmon("report", *arguments, "-o", page_path)
    browser.open_page(page_path, scheme)
    return page_path


def get_chart_series(browser, title):
    charts = (
        chart
        for group in json.loads(browser.evaluate_expression(PLOT_DATA_SCRIPT))["groups"]
        for chart in group
    )
    return {
        series["name"]: series for chart in charts if chart["title"] == title for series in chart["lines"]
    }


def test_report_renders_offline_without_errors_and_matches_summary(sandbox, browser, recording_path):
    page_path = open_report(sandbox, browser, recording_path)
    [run] = sandbox.summarize_runs(recording_path)
    assert browser.drain_errors() == []
    assert browser.drain_requests() == [page_path.as_uri()]
    assert browser.get_texts(".verdict") == [run["verdict"]]
    expected_headings = [
        "Wall time breakdown",
        "Resource usage",
        "Metrics",
        "Epochs",
        "Ranks",
        "Hardware",
        "Config",
    ]
    assert browser.get_texts("h2") == expected_headings
    assert browser.evaluate_expression("document.querySelectorAll('.scatterlayer .js-line').length") >= 5
    tiles = dict(zip(browser.get_texts(".tiles dt"), browser.get_texts(".tiles dd"), strict=True))
    assert tiles["peak memory"] == formatting.format_bytes(run["memory_peak_bytes"])
    assert tiles["samples/s"] == formatting.format_number(run["phases"][0]["samples_per_second"])
    assert max(get_chart_series(browser, "Memory")["job"]["y"]) == pytest.approx(
        run["memory_peak_bytes"] / 2**20, 1e-4
    )
    summary_rows = [
        line.split() for line in sandbox.run_sysmon("summary", recording_path).stdout.splitlines()
    ]
    rows = browser.evaluate_expression("[...document.querySelectorAll('tr')].map(row => row.innerText)")
    assert all(row.split() in summary_rows for row in rows[: -1 - len(run["ranks"])])
    annotations = " ".join(browser.get_texts(".annotation-text"))
    assert "epoch 0" in annotations
    assert "limit" in annotations
    assert ("killed" in annotations) == (recording_path.stem == "killed")
    assert ("GPU" in browser.evaluate_expression("document.body.innerText")) == (
        recording_path.stem == "two_ranks"
    )


def test_drag_zooms_every_chart_and_double_click_resets(sandbox, browser, recordings_directory):
    open_report(sandbox, browser, recordings_directory / "healthy.json")
    initial_ranges = browser.evaluate_expression(X_RANGES_SCRIPT)
    plot = browser.driver.find_element("css selector", ".nsewdrag[data-subplot=xy2]")
    actions = ActionChains(browser.driver).move_to_element(plot)
    actions.click_and_hold().move_by_offset(150, 0).release().perform()
    wait_until(
        lambda: (
            (ranges := browser.evaluate_expression(X_RANGES_SCRIPT)) != initial_ranges
            and ranges[0] == ranges[1]
        )
    )
    (start, end), _ = browser.evaluate_expression(X_RANGES_SCRIPT)
    assert 0 < start < end < initial_ranges[0][1]
    ActionChains(browser.driver).double_click(plot).perform()
    wait_until(lambda: browser.evaluate_expression(X_RANGES_SCRIPT) == initial_ranges)
    assert browser.drain_errors() == []


def test_theme_follows_system_color_scheme_and_can_be_toggled(sandbox, browser, recordings_directory):
    colors_script = (
        "[getComputedStyle(document.body).color, document.querySelector('.charts').layout.font.color]"
    )
    page_path = open_report(sandbox, browser, recordings_directory / "healthy.json", scheme="dark")
    dark_colors = browser.evaluate_expression(colors_script)
    browser.open_page(page_path, "light")
    assert set(browser.evaluate_expression(colors_script)).isdisjoint(dark_colors)
    browser.driver.find_element("id", "theme").click()
    wait_until(lambda: browser.evaluate_expression(colors_script) == dark_colors)


def test_report_escapes_hostile_names(sandbox, browser, hostile_recording):
    path, hostile_text = hostile_recording
    page_path = open_report(sandbox, browser, path)
    assert browser.get_texts("h1")[0].startswith(formatting.escape_unprintable(hostile_text))
    assert formatting.truncate_text(hostile_text) in browser.get_texts("text[class^=legend]")
    assert any(
        annotation.startswith(formatting.truncate_text(hostile_text, 60))
        for annotation in browser.get_texts(".annotation-text")
    )
    assert browser.evaluate_expression("document.images.length") == 0
    assert browser.drain_errors() == []
    assert browser.drain_requests() == [page_path.as_uri()]


def test_downsampling_preserves_maximum_and_minimum(sandbox, browser, recording_template):
    def set_memory_peak(snapshot, elapsed_seconds):
        snapshot["job"]["memory_peak_bytes"] = {4321: 900, 7777: 1}.get(elapsed_seconds, 100) << 20

    path = generate_recording(
        sandbox.directory / "long.json",
        recording_template,
        12_000,
        epoch_seconds=10,
        modify_snapshot=set_memory_peak,
    )
    open_report(sandbox, browser, path)
    series = get_chart_series(browser, "Memory")["job"]
    assert len(series["y"]) <= 3002
    assert min(series["y"]) == 1
    assert max(series["y"]) == 900
    assert series["x"][series["y"].index(900)] == pytest.approx(4321 / 60, abs=0.001)
    assert any("rows omitted" in cell for cell in browser.get_texts("td.muted"))


def test_directory_report_has_each_run_and_overview(sandbox, browser, recordings_directory):
    open_report(sandbox, browser, recordings_directory, "--run", "net")
    assert [title.split() for title in browser.get_texts("h1")] == [
        ["net", status] for status in ("finished", "killed", "finished")
    ]
    assert len(browser.get_texts(".overview tbody tr")) == 3
    browser.evaluate_expression("scrollTo(0, document.body.scrollHeight)")
    wait_until(
        lambda: browser.evaluate_expression("[...document.querySelectorAll('article')].pop().dataset.drawn")
    )
    assert browser.drain_errors() == []
