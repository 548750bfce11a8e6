"""The dashboard's page, in a real browser."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from browser import PATIENCE_MS, open_desktop
from conftest import eventually
from playwright.sync_api import expect

MARKUP = "<img src=x onerror=alert(1)>"
JOB = """
epochs = 1_000_000
graph = "loss = mean(cross_entropy(linear(relu(linear(x, 64, name='a')), 4, name='b'), y))"
data.train = { x = "x.npy", y = "y.npy" }
[[phase]]
data = "train"
batch = 128
minimize = "loss"
optimizer = { kind = "adam" }
accumulate = { loss = "mean(loss)" }
"""

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def desktop(tmp_path_factory):
    with open_desktop(tmp_path_factory.mktemp("desktop")) as desktop:
        yield desktop


@pytest.fixture
def folder(croton, rng):
    croton.save(x=rng.normal(size=(4096, 32)).astype("float32"), y=rng.integers(4, size=4096))
    (croton.folder / f"{MARKUP}.toml").write_text(JOB)
    return croton.folder


def kill_child(parent, argument):
    lists = Path(f"/proc/{parent.pid}/task").glob("*/children")
    children = [child for listing in lists for child in listing.read_text().split()]
    [victim] = [
        c for c in children if argument in Path(f"/proc/{c}/cmdline").read_text().split("\0")
    ]
    os.kill(int(victim), signal.SIGKILL)


def end_of_the_curve(page, side):
    """The epoch that the chart names, with the pointer at one of its sides."""
    plot = page.locator("[data-chart=loss]")
    plot.hover(position={"x": {"left": 1, "right": plot.bounding_box()["width"] - 1}[side], "y": 9})
    page.evaluate("new Promise(requestAnimationFrame)")
    return float(page.get_by_text("at epoch").inner_text().split()[-1].replace(",", ""))


def see_the_curve_grow(page):
    curve = page.locator("[data-series='train.loss'] path.passes")
    eventually(lambda: "L" in curve.get_attribute("d"))
    drawn, reached = curve.get_attribute("d"), end_of_the_curve(page, "right")
    eventually(lambda: end_of_the_curve(page, "right") > reached + 1)
    assert curve.get_attribute("d") != drawn
    return reached


def test_a_page_follows_a_run_through_kills_and_needs_its_token(desktop, folder):
    options = ["--workers=2", "--threads=1", "--commit-interval=0.2", "--heartbeat-timeout=60"]
    with (
        (folder / "log").open("w") as log,
        desktop.croton(folder, "run", f"{MARKUP}.toml", *options, stderr=log) as run,
        desktop.page() as page,
    ):
        faults, requests = [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
        page.on("request", lambda request: requests.append(request.url))
        eventually(lambda: "epoch 1/" in (folder / "log").read_text())
        link = json.loads(next(folder.glob("runs/*/.state/cluster.json")).read_text())["dashboard"]
        address, token = link.split("#token=")

        for url, refusal in (address, "needs its token"), (f"{address}#token=0", "is not the"):
            page.goto(url)
            expect(page.locator("h1")).to_contain_text(refusal)
            assert "worker-" not in page.content()

        page.goto(link)
        expect(page.locator("h1")).to_have_text(MARKUP)
        assert page.url == address
        assert page.locator("main img").count() == 0
        expect(page.locator("#variables")).to_contain_text("a.weight")
        see_the_curve_grow(page)

        row = page.locator("#workers tr", has_text="worker-1")
        events = page.locator("#timeline li")
        expect(row).to_contain_text("of 4")
        kill_child(run, "--name=worker-1")
        expect(page.locator("li.loss")).to_contain_text("worker-1 was lost")
        expect(events.filter(has_text="worker-1 joined")).to_have_count(2)
        expect(row).to_contain_text("train: shards 3\N{EN DASH}4 of 4")

        reached = see_the_curve_grow(page)
        kill_child(run, "coordinator")
        expect(events.filter(has_text="the coordinator started again")).to_have_count(1)
        expect(events.filter(has_text="worker-1 joined")).to_have_count(3)
        see_the_curve_grow(page)

        # What a page that is loaded anew knows of earlier passes comes from the store.
        page.reload()
        eventually(lambda: end_of_the_curve(page, "left") < reached / 2)
        run.kill()
        expect(page.get_by_role("status")).to_contain_text("no answer")
        expect(page.locator("h1")).to_have_text(MARKUP)

    assert faults == []
    assert all(url.startswith(address) and token not in url.split("#")[0] for url in requests)
    assert (folder / "log").read_text().count(f"dashboard: {address} ") == 1
    assert token not in (folder / "log").read_text()


def test_a_page_shows_a_standing_cluster_off_loopback_over_tls(desktop, folder):
    desktop.ip("address add 10.9.0.1/32 dev lo")
    cluster = "--cluster=state/cluster.json"

    def command(*arguments):
        with desktop.croton(folder, *arguments, cluster, stdout=subprocess.DEVNULL) as process:
            assert process.wait(timeout=120) == 0

    with (
        desktop.croton(folder, "coordinator", "--state=state", "--listen=10.9.0.1:7000"),
        desktop.page(ignore_https_errors=True) as page,
    ):
        eventually((folder / "state/cluster.json").exists)
        link = json.loads((folder / "state/cluster.json").read_text())["dashboard"]
        assert link.startswith("https://10.9.0.1:7000/")
        page.goto(link)
        expect(page.locator("h1")).to_have_text("No job yet")

        with desktop.croton(folder, "worker", cluster, f"--name={MARKUP}", "--threads=1"):
            (folder / "short.toml").write_text(JOB.replace("1_000_000", "3"))
            command("submit", "short.toml", "--wait", "--out=out")
            command("submit", f"{MARKUP}.toml")
            command("set", MARKUP, "2.5")
            expect(page.locator("h1")).to_have_text(MARKUP)
            expect(page.locator("#workers td.name")).to_have_text(MARKUP)
            expect(page.locator("#shared tbody tr")).to_contain_text([f"{MARKUP}float64"])
            expect(page.locator("#shared")).to_contain_text("2.500")
            assert page.locator("main img").count() == 0

            page.get_by_role("link").filter(has_text="short").click()
            expect(page.locator("#job .badge")).to_have_text("done")
            loss = json.loads((folder / "out/result.json").read_text())["accumulators"][
                "train.loss"
            ]
            expect(page.locator(".legend b")).to_have_text(f"{loss:.3f}")
