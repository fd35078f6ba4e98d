"""From a term's text to its kind, and from a kind on some cells to the class of structure that serves it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import numpy as np

from jaxmle.covariances.composite import LevelStructures, ProductStructure, axis_cells, level_cells
from jaxmle.covariances.factors import FactorStructure
from jaxmle.covariances.kinds import KINDS, SCALES_ONLY, Kind
from jaxmle.covariances.known_rows import KnownRows
from jaxmle.covariances.serial import AnteStructure, ArmaStructure
from jaxmle.covariances.structure import Cells, Structure
from jaxmle.formula.predictor import GroupedPlaces
from jaxmle.formula.syntax import StructureSyntax

_FORMS = {None: Structure, "fa": FactorStructure, "rr": FactorStructure, "arma": ArmaStructure, "ante": AnteStructure}
_FORMS["known_variance"] = KnownRows


def kind_of(kinds: Mapping[str, object], syntax: StructureSyntax) -> Kind:
    """The kind that a term names, with its options. Under `by=` it is that of each level."""
    if syntax.by:
        return kind_of(kinds, syntax.parts[0])
    if syntax.parts:
        factors = tuple(kind_of(kinds, part) for part in syntax.parts)
        if any(factor.form in ("fa", "rr") for factor in factors):
            raise ValueError(f"In {syntax.source}, a product cannot have fa or rr as a factor. Use us, csh or diag.")
        has_variances = any(factor.has_variances for factor in factors)
        is_stationary = all(factor.is_stationary for factor in factors)
        return replace(SCALES_ONLY, has_variances=has_variances, is_stationary=is_stationary, factors=factors)
    if not isinstance(kind := kinds[syntax.kind], Kind):
        raise ValueError(f"{syntax.source} is a random term. Put it in the formula, by itself and with no options.")
    for name, value in syntax.options:
        if name not in kind.options:
            raise ValueError(f"{syntax.source} has no option {name}=. It takes {'=, '.join([*kind.options, 'by'])}=.")
        if type(value) is not int:
            raise ValueError(f"In {syntax.source}, {name} must be a whole number, and not negative.")
    given = cast(dict[str, int], dict(syntax.options))
    defaults = dict.fromkeys(kind.options, 0) if given else kind.options
    return replace(kind, options={**defaults, **given}) if given else kind


def structure_of(kind: Kind, term: GroupedPlaces, cells: Cells, has_scale: bool = True) -> Structure:
    """Put a kind on the `cells` of a term. `has_scale` is as in `Structure`."""
    members, places = list[Structure](), cells.places
    if term.syntax.by:
        for k in range(len(places.axes[0].points)):
            # The scales' intercept stands for the first level's standard deviation alone.
            is_scaled = has_scale or (k > 0 and cells.scales is not None)
            members.append(structure_of(kind, term.part(0), level_cells(cells, k, len(places.points))[1], is_scaled))
        return LevelStructures(kind, term, cells, has_scale, tuple(members), tuple(map(str, places.axes[0].labels)))
    if kind.form == "ante" and len(places.points) == 1:
        kind = KINDS["diag"]
    if not kind.factors:
        return _FORMS[kind.form](kind, term, cells, has_scale)
    scaled = int(np.argmax([factor.has_variances for factor in kind.factors]))
    for k, factor in enumerate(kind.factors):
        along = axis_cells(cells, k, k == scaled)
        once = np.unique(along.codes.astype(np.int64) * len(along.places.points) + along.slots, return_index=True)[1]
        along = Cells._make(part[once] if isinstance(part, np.ndarray) else part for part in along)
        members.append(structure_of(factor, term.part(k), along, has_scale and k == scaled))
    titles = tuple(member.term.time for member in members)
    return ProductStructure(kind, term, cells, has_scale, tuple(members), titles, scaled)
