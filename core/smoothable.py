"""What randomised smoothing needs of a model and of its settings. Owner, oracle and caller all check it here."""

import math

from ..protos.errors import InvalidArgument, NotPermitted, UnknownTensor, WrongDtype
from .description import Description, Smoothing
from .noise import fewest_to_predict

SIGMA_RANGE = (1e-12, 1e12)


def noisy_input(model: Description, name: str | None, sigma: float) -> str:
    """The input that takes noise of `sigma`: the one named, or else the model's only one of floats."""
    if not SIGMA_RANGE[0] <= sigma <= SIGMA_RANGE[1]:
        raise InvalidArgument(f"sigma is {sigma}; it is a standard deviation, and must be a finite number above 0")
    if not model.classes:
        raise InvalidArgument("the model is not a classifier, so it has no labels to smooth")
    if not model.repeatable:
        raise InvalidArgument("the model's answers are random, so no vote can be trusted; export it without dropout")
    if not model.independent_rows:
        raise InvalidArgument(
            "the model's rows depend on one another, as under batch statistics or dynamic quantisation, so its votes "
            "would not be independent; its owner can freeze batch statistics with `zoracle apply`"
        )
    dtypes = {spec.name: spec.dtype for spec in model.inputs}
    if name is not None and name not in dtypes:
        raise UnknownTensor(f"the model has no input {name[:200]!r}; its inputs are {', '.join(dtypes)}")
    floats = [known for known, dtype in dtypes.items() if dtype.startswith("float") and name in (None, known)]
    if not floats:
        raise WrongDtype(
            "Gaussian noise needs an input of floats, and " + (f"{name!r} is" if name else "the model has") + " none"
        )
    if served := model.smoothing:
        if served.input not in floats or not math.isclose(sigma, served.sigma):
            raise NotPermitted(f"the owner smooths input {served.input!r} at sigma {served.sigma:g}, and at no other")
        return served.input
    if len(floats) > 1:
        raise InvalidArgument(f"set input (--input) to the one that takes the noise: one of {', '.join(floats)}")
    return floats[0]


def require_level(alpha: float) -> None:
    if not 1e-15 <= alpha < 0.5:
        raise InvalidArgument(f"alpha is {alpha}; it is the chance of a wrong answer, from 1e-15 to below 0.5")


def smoothing(model: Description, name: str | None, sigma: float, n: int, alpha: float) -> Smoothing:
    """Settings for PREDICT."""
    require_level(alpha)
    if n < (fewest := fewest_to_predict(alpha)):
        raise InvalidArgument(f"with n = {n} every row would abstain; alpha = {alpha:g} takes n = {fewest} or more")
    return Smoothing(noisy_input(model, name, sigma), sigma, n, alpha)
