"""The foot of the form: the plan, a licence to accept, and the Generate button."""

from markupsafe import Markup

from models.family import Licence
from reelwright.catalogue.licence import NO_RIGHTS
from reelwright.ui import markup
from reelwright.ui.form.planning import Verdict
from reelwright.ui.form.reading import Reading
from reelwright.ui.form.view.controls import command
from reelwright.ui.markup import join, tag
from reelwright.ui.wording import on_page
from shared.weights.hub import readable_size


def licence_view(reading: Reading, licence: Licence | None) -> Markup | None:
    if not licence:
        return None
    link = tag("a", "Read the licence", href=licence.url, target="_blank", rel="noreferrer")
    accept = command("I have read the licence and accept it", "accept-licence", data_value=licence.id)
    if reading.app.path_policy.is_remote:
        accept = markup.notes(["It can be accepted only on a page that is not shared."])
    terms = tag("p", licence.warning, " ", link, ".")
    return tag("div.rwf-notice", terms, markup.notes([NO_RIGHTS]), tag("div", accept), id="licence")


def notices_view(verdict: Verdict) -> Markup:
    """The job's notices, and how it will run."""
    details = None
    if verdict.task:
        description = verdict.task.description()
        summary = tag("summary", f"{description.memory} · {description.time}")
        details = tag("details", summary, markup.notes(description.details), id="f-how")
    return tag("div", details, markup.notes(map(on_page, verdict.notices)), id="notices")


def bar_view(reading: Reading, verdict: Verdict, said: str, refusal: str) -> Markup:
    """The bar that stays in view. `said` and `refusal` are the outcome of the last command."""
    if id := reading.state.editing:
        main = command(f"Save job {id}", "save-job", ".rw-primary", id="generate")
        other = command("Stop editing", "stop-editing", id="f-reset")
    else:
        title = "Generate" if verdict.count == 1 else f"Generate {verdict.count:,} videos"
        main = command(title, "generate", ".rw-primary", id="generate", title="Ctrl+Enter")
        other = command("Reset", "reset", id="f-reset")
    if refusal and refusal in (verdict.refusal, verdict.missing):
        refusal = "Nothing is queued."
    outcome = join([markup.error(on_page(refusal)), tag("p.rwf-said", said) if said else None])
    return tag(
        "div.rwf-bar",
        tag("div.rw-text", tag("div", _headline(verdict), id="plan"), tag("div", outcome, id="said", role="status")),
        tag("div.rw-actions", main, other),
        id="f-bar",
    )


def _headline(verdict: Verdict) -> Markup:
    download = None
    if verdict.download is not None:
        size = tag("b.rwf-download", f"{readable_size(verdict.download)} to download")
        download = size if verdict.download else tag("span", "nothing to download")
    if verdict.task:
        return tag("p", tag("b.rw-fits", "Fits. "), verdict.facts, " · ", download)
    if verdict.refusal:
        return join([markup.error(on_page(verdict.refusal)), tag("p", download) if verdict.download else None])
    step = "Read and accept the model's licence." if verdict.licence else verdict.missing
    return tag("p", tag("b", step), " ", download if verdict.download else None)
