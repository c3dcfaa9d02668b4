"""Holds a model back until the user has accepted its licence, if that restricts who may use it."""

from collections.abc import Collection

from models.family import Licence
from shared.errors import UserError

NO_RIGHTS = "Accepting here grants you no rights: it only says that you have read the licence and may use the model."


class LicenceNotAccepted(UserError):
    """Raised before anything of the model is fetched or run."""

    def __init__(self, licence: Licence) -> None:
        self.licence = licence
        super().__init__(
            f"{terms_of(licence)} {NO_RIGHTS} To accept, add --accept-licence {licence.id}, or save it as the "
            f'setting accept_licences; in Python, use Engine(accept_licences="{licence.id}").'
        )

    def __reduce__(self) -> tuple[type, tuple[Licence]]:
        return type(self), (self.licence,)


def terms_of(licence: Licence) -> str:
    """What the user must be shown, with the link."""
    return f"{licence.warning} Read the licence: {licence.url} ."


def require_accepted(licence: Licence | None, accepted: Collection[str]) -> None:
    """Raises `LicenceNotAccepted` unless there is no licence to accept, or `accepted` has its id."""
    if licence and licence.id not in accepted:
        raise LicenceNotAccepted(licence)
