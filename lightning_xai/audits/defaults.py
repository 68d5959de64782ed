from typing import Any

from lightning_xai.audits.calibration import Calibration
from lightning_xai.audits.drift import AttributionDrift
from lightning_xai.audits.fidelity.audit import SurrogateFidelity
from lightning_xai.audits.stability.audit import SoftStability
from lightning_xai.trainer.callback import Audit


def default_callbacks(**common: Any) -> list[Audit]:
    """Drift, calibration, stability and fidelity, all with the same common settings.

    One with no meaning for the model, as calibration has none for a regressor, is left out with a note.
    A `name` goes in front of each one's key prefix, and `explainers` go to the two that take them.
    """
    name, explainers = common.pop("name", None), common.pop("explainers", None)
    audits = [AttributionDrift(explainers), Calibration(), SoftStability(explainers), SurrogateFidelity()]
    for audit in audits:
        audit.adopt(**common)
        audit.optional = True
        audit.name = f"{name}_{audit.name}" if name else audit.name
    return audits
