"""The dashboard over a store of 100,000 jobs: `python -m benchmarks.dashboard`."""

import os
import statistics
import time

import psutil
from sqlalchemy import delete, update

from benchmarks.measure import report, scratch_project
from poolform.jobs import schema
from tests.dashboard import rig
from tests.dashboard.stores import fill, open_context, set_pool

JOBS, WAITING, WORKERS, DAYS = 100_000, 1000, 25, 20
GPUS = 8 * WORKERS
VIEWS = ("pools", "jobs", "jobs/50000", "timeline", "spend?period=30d")


def history(now):
    """Every GPU has run one job after another, and runs one now."""
    ran = JOBS - WAITING
    each = DAYS * 86400 * GPUS / ran
    for n in range(ran):
        start, is_live = now - DAYS * 86400 + n // GPUS * each, n >= ran - GPUS
        where = (f"gpu-{n % GPUS // 8}", n % 8, start, None if is_live else start + 0.9 * each)
        yield {"name": f"sweep-{n // 1000}", "status": "RUNNING" if is_live else "SUCCEEDED", "ran": where}
    yield from ({"name": "next", "submitted_at": now} for _ in range(WAITING))


def drawn(browser, address, selector):
    """In a new tab with nothing cached, from asking for the address to the frame after the view is on the page."""
    page = browser.new_page()
    began = time.perf_counter()
    page.goto(address, wait_until="commit")
    page.wait_for_function("selector => document.querySelector(selector)", arg=selector)
    page.evaluate("() => new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
    taken = time.perf_counter() - began
    page.close()
    return taken


def first_view(browser, served, view, note=""):
    bare, full = f"{served.origin}/static/icon.svg", f"{served.address}#/{view}"
    times = [(drawn(browser, full, "main .card:not(.empty)"), drawn(browser, bare, "svg")) for _ in range(5)]
    taken, baseline = map(statistics.median, zip(*times, strict=True))
    report(f"first view of `{view}`{note}", taken, "1 s", "s", baseline, "a tab with one icon")


def answer(served, path, note=""):
    """The server's processor time, which is what polling costs."""
    server = psutil.Process(served.process.pid)

    def cost(path, times):
        before = sum(server.cpu_times()[:2])
        for _ in range(times):
            served.client.get(path, headers=served.bearer).raise_for_status()
        return (sum(server.cpu_times()[:2]) - before) / times

    report(f"answering `{path}`{note}", cost(path, 5), "", "ms", cost("/static/icon.svg", 50), "a static file")


def main():
    print(f"Load average at the start: {os.getloadavg()[0]:.1f}, on {os.cpu_count()} cores.")
    with scratch_project() as project, rig.browser() as browser:
        store, now = open_context(project).store, time.time()
        with store.write() as connection:
            set_pool(connection, now - DAYS * 86400, WORKERS)
            fill(connection, history(now))
        with rig.dashboard(project) as served:
            for view in VIEWS:
                first_view(browser, served, view)
            for path in (*(f"/api/{view}" for view in ("summary", *VIEWS, "jobs?search=sweep-7")), "/metrics"):
                answer(served, path)

            with store.write() as connection:
                connection.execute(delete(schema.attempts).where(schema.attempts.c.ended_at.is_not(None)))
                connection.execute(
                    update(schema.jobs).where(schema.jobs.c.status == "SUCCEEDED").values(status="PENDING")
                )
            first_view(browser, served, "jobs?status=waiting", ", 99,800 waiting")
            answer(served, "/api/jobs?status=waiting", ", 99,800 waiting")
            answer(served, f"/api/jobs/{JOBS}", ", the last of them")


if __name__ == "__main__":
    main()
