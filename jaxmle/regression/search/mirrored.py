"""Settle the coordinates whose sign means nothing, such as a factor's loadings, once a maximum has been found."""

import numpy as np

from jaxmle.regression.coordinates.named import named_coordinates
from jaxmle.regression.maximum import Method
from jaxmle.regression.specification import Specification
from jaxmle.solver.solution import Solution
from jaxmle.solver.status import BOUNDARY

# Coordinates within this many standard errors of zero are zero. That moves the log-likelihood by about its square.
_ZERO = 3e-4


def with_settled_signs(model: Specification, method: Method, maximum: Solution) -> Solution:
    """Make the first coordinate of each `mirrored` set positive, and report a set that has vanished as a boundary.

    The first axis is of responses. Signs stay as they are where a held value or a penalty may depend on them.
    """
    sets = [span.start + places for structure, span in model.structures for places in structure.mirrored]
    if not sets:
        return maximum
    z, side, root, code = (np.array(part) for part in (maximum.z, maximum.side, maximum.root, maximum.status))
    is_held = np.isin(np.arange(z.shape[1]), named_coordinates(model, model.fix)[0])
    signs, stderr = np.ones(z.shape), np.linalg.norm(root, axis=-1)
    for places in sets:
        if not len(free := places[~is_held[places]]) or z[:, places[is_held[places]]].any():
            continue
        is_zero = (abs(z[:, free]) < _ZERO * stderr[:, free]).all(1) & maximum.converged
        side[np.ix_(is_zero, free)], code[is_zero] = -1, BOUNDARY
        signs[:, free] = np.where(is_zero, 0, np.where((z[:, free[0]] < 0) & (method.penalty is None), -1, 1))[:, None]
    maximum = maximum._replace(z=z * signs, side=side, root=root * signs[..., None], status=code)
    return maximum if maximum.moves is None else maximum._replace(moves=maximum.moves * signs[:, None])
