"""The Models tab's actions: download, remove, accept a licence, and add or drop a model folder."""

import threading
from collections.abc import Callable
from contextlib import nullcontext

from reelwright.catalogue.downloads import Removal, remove_downloads, sources_of
from reelwright.job.options import Job
from reelwright.job.settings import Settings
from reelwright.prefetch import needs_of
from reelwright.ui.activity import Activity, holding_the_card
from reelwright.ui.app_state import AppState
from reelwright.ui.models.inventory import Folder, Inventory, Item, take_inventory
from reelwright.ui.presets import delete_preset
from shared.errors import UserError
from shared.files import is_dir
from shared.folders import user_path
from shared.monitor import Monitor
from shared.weights.hub import HubError


class ModelManager:
    """The inventory, and the downloads and removals under way. Every browser tab shares one.

    An action takes only the name of a listed item, so none can be aimed at a path.
    """

    def __init__(self, app: AppState) -> None:
        self.app = app
        self.activities: dict[str, Activity] = {}  # by the item's name
        self._inventory: Inventory | None = None
        self._lock = threading.RLock()

    @property
    def is_remote(self) -> bool:
        return self.app.path_policy.is_remote

    def inventory(self) -> Inventory:
        """The last inventory. A new one is taken after `refresh`, and after each action that changes the disk."""
        with self._lock:
            if self._inventory is None:
                self._inventory = take_inventory(self.app.settings, self.app.runner.machine)
            return self._inventory

    def refresh(self) -> None:
        with self._lock:
            self._inventory = None

    def item(self, name: str) -> Item:
        if item := next((item for item in self.inventory().items if item.name == name), None):
            return item
        raise UserError("That model or preset is not listed. It may have been deleted.")

    def is_busy(self, name: str) -> bool:
        return name in self.activities and self.activities[name].is_running

    def download(self, name: str) -> None:
        """Starts to fetch what the item lacks."""
        item = self.item(name)
        if item.licence:
            raise UserError(f"{item.title} has a licence to accept first. Press its Licence button.")
        needs = needs_of(name, Job(), self.app.settings, self.app.runner.machine)

        def fetch(monitor: Monitor) -> None:
            try:
                needs.fetch(monitor)
            except UserError as error:
                cause = error.__cause__ if isinstance(error.__cause__, HubError) else error
                if not isinstance(cause, HubError):
                    raise
                advice = "Press Download again: it goes on where it stopped."  # in place of the command line's
                raise UserError(f"{cause} {advice}") from error

        self._start(name, f"Downloading {name}", fetch)

    def removal(self, name: str) -> Removal:
        """What `remove` would delete and keep."""
        self._require_local("Downloads cannot be removed")
        self._require_unused(self.item(name))
        return remove_downloads([name], self.app.settings, Monitor(), dry_run=True)

    def remove(self, name: str) -> None:
        """Starts to delete what was downloaded for the item. The user's own files stay."""
        self.removal(name)

        def delete(monitor: Monitor) -> None:
            # An idle worker may still have the files open, and Windows then refuses to delete them.
            is_idle = not self.app.queue.entries("running", "waiting", limit=1)
            with holding_the_card(self.app, monitor) if is_idle else nullcontext():
                remove_downloads([name], self.app.settings, monitor)

        self._start(name, f"Removing {name}", delete)

    def cancel(self, name: str) -> None:
        if activity := self.activities.get(name):
            activity.cancel()

    def dismiss(self, name: str) -> None:
        """Forgets an activity that has ended, and so its error."""
        with self._lock:
            if not self.is_busy(name):
                self.activities.pop(name, None)

    def accept_licence(self, name: str) -> None:
        """Saves that the user has read the licence of the item's model, and accepts it."""
        self._require_local("A licence cannot be accepted")
        if licence := self.item(name).licence:
            self.app.change_settings(accept_licences=[*self.app.settings.accept_licences, licence.id])
            self.refresh()

    def delete_preset(self, name: str) -> None:
        self._require_local("Presets cannot be deleted")
        delete_preset(self.item(name).name)
        self.refresh()

    def add_folder(self, typed: str) -> Folder:
        """Adds a model folder to the settings, and returns what was found in it."""
        self._require_local("Folders cannot be changed")  # first, so that nothing tells whether a path exists
        if not typed.strip():
            raise UserError("Type or paste the path of a folder first.")
        [text] = Settings.parse({"model_folders": [typed.strip()]}).model_folders
        path = user_path(text)
        if not is_dir(path):
            raise UserError(f'"{text}" is not a folder, so it was not added. Check its spelling, and its disk.')
        with self._lock:
            others = [folder for folder in self.app.settings.model_folders if user_path(folder) != path]
            self.app.change_settings(model_folders=[*others, str(path)])
            self.refresh()
            return self.inventory().folders[-1]

    def drop_folder(self, path: str) -> None:
        """Stops searching a model folder. Its files stay."""
        self.app.change_settings(model_folders=[each for each in self.app.settings.model_folders if each != path])
        self.refresh()

    def _start(self, name: str, title: str, work: Callable[[Monitor], None]) -> None:
        def run(monitor: Monitor) -> None:
            try:
                work(monitor)
            finally:
                self.refresh()

        with self._lock:
            if not self.is_busy(name):
                self.activities[name] = Activity(title, run)

    def _require_local(self, refusal: str) -> None:
        if self.is_remote:
            raise UserError(f"{refusal} while the page is shared. Do that on the machine that serves it.")

    def _require_unused(self, item: Item) -> None:
        """Refuses to remove what a queued job needs, since that job would fail or fetch it all again."""
        loras = {(source.repo, source.path) for source in sources_of(item.name)}
        for entry in self.app.queue.entries("running", "waiting"):
            runs = [run.options for run in entry.variants.runs] if entry.variants else []
            for job in (entry.job, *runs):
                uses_lora = any((lora.get("repo"), lora.get("path")) in loras for lora in job.get("loras") or ())
                if uses_lora or job.get("model") == item.name:
                    raise UserError(f"Job {entry.id} in the queue needs {item.name}. Let it end, or cancel it, first.")
