"""Measures the card from the page: the doctor's trials, and the benchmark. Neither runs beside a job."""

import threading
from collections.abc import Callable

from reelwright.bench.markdown import markdown
from reelwright.bench.report import report_on
from reelwright.bench.speed import measure_speed
from reelwright.doctor import run_trials
from reelwright.ui.activity import Activity, holding_the_card
from reelwright.ui.app_state import AppState
from shared.errors import UserError
from shared.monitor import Monitor


class Measurer:
    """The measurement that runs or ran last, and the last benchmark's report. Every browser tab shares one."""

    def __init__(self, app: AppState) -> None:
        self._app = app
        self._lock = threading.Lock()
        self.activity: Activity | None = None
        self.report = ""  # in Markdown

    def start_trials(self) -> None:
        machine = self._app.runner.machine
        self._start("Measuring the attention modes", lambda monitor: run_trials(machine, monitor, again=True))

    def start_bench(self) -> None:
        machine = self._app.runner.machine

        def bench(monitor: Monitor) -> None:
            self.report = markdown(report_on(machine, measure_speed(machine, monitor), model_wanted=False))

        self._start("Running the benchmark", bench)

    def stop(self) -> None:
        """Cancels the measurement that runs, or forgets one that has failed."""
        with self._lock:
            if self.activity and self.activity.is_running:
                self.activity.cancel()
            else:
                self.activity = None

    def _start(self, title: str, measure: Callable[[Monitor], object]) -> None:
        def work(monitor: Monitor) -> None:
            with holding_the_card(self._app, monitor):
                measure(monitor)

        with self._lock:
            if self.activity and self.activity.is_running:
                raise UserError("The card is being measured already. Wait for that, or cancel it.")
            self.activity = Activity(title, work)
