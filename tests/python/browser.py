"""Chromium in a network namespace of its own, where it can reach only what a test starts."""

import os
import shlex
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from conftest import BINARY, skip
from machines import need_namespaces
from playwright.sync_api import Browser, sync_playwright

TIER = "the dashboard in a browser"
ISOLATE = ["unshare", "--user", "--map-root-user", "--net"]
PATIENCE_MS = 120_000


def find_chromium():
    need_namespaces(TIER)
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    return program or skip(TIER, "Chromium, from Debian's chromium")


@dataclass
class Desktop:
    """A machine with a browser, and no network but its loopback device."""

    enter: list
    browser: Browser

    def ip(self, command):
        subprocess.run([*self.enter, "ip", *command.split()], check=True)

    @contextmanager
    def croton(self, folder, *arguments, **options):
        env = os.environ | {"CROTON_CACHE_DIR": str(folder / "cache")}
        command = [*self.enter, BINARY, *arguments]
        with subprocess.Popen(command, cwd=folder, env=env, text=True, **options) as process:
            try:
                yield process
            finally:
                process.kill()

    @contextmanager
    def page(self, **options):
        with self.browser.new_context(**options) as context:
            context.set_default_timeout(PATIENCE_MS)
            yield context.new_page()


@contextmanager
def open_desktop(folder):
    chromium = find_chromium()
    with ExitStack() as stack:
        hold = [*ISOLATE, "sh", "-c", "ip link set lo up && echo && exec cat"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = stack.enter_context(subprocess.Popen(hold, **pipes))
        stack.callback(holder.kill)
        assert holder.stdout.readline()
        enter = ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]

        # Playwright speaks to the browser through pipes, which cross the namespace's border.
        program = folder / "chromium"
        program.write_text(f'#!/bin/sh\nexec {shlex.join([*enter, chromium])} "$@"\n')
        program.chmod(0o755)
        launcher = stack.enter_context(sync_playwright()).chromium
        browser = launcher.launch(
            executable_path=program,
            args=["--disable-gpu", "--no-proxy-server"],
            timeout=PATIENCE_MS,
        )
        stack.callback(browser.close)
        yield Desktop(enter, browser)
