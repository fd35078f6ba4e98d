"""Search for the highest maximum of a model with random effects, and put variances that belong at zero exactly there.

The solver climbs to one local maximum. Each step of the search is another climb: from other variances, without a term,
or with a coordinate held. `fields.py` and `variances.py` have those steps, and `climbs.py` what they share.
"""

import numpy as np

from jaxmle.regression.search.climbs import Climbs, SearchResult
from jaxmle.regression.search.fields import settle_fields
from jaxmle.regression.search.variances import find_highest, pin_sigma, pin_variances
from jaxmle.solver.status import BOUNDARY, INTERIOR, INVALID, STALLED, UNIDENTIFIED


class Search(Climbs):
    """Makes the first climb when it is constructed. `finish` then makes all the others."""

    def finish(self) -> SearchResult:
        """Run every step of the search, and return the best maxima with their final status."""
        settle_fields(self)
        if self.triangles.size:
            find_highest(self)
            pin_sigma(self)
            pin_variances(self)
        verdict, pinned, is_level, is_noiseless, _ = self.best
        code = np.where((verdict.status == INVALID) & self.variances.is_exact, STALLED, verdict.status)
        is_off = np.any([self.switch(verdict.fit, k) == 0 for k in range(len(self.variances.structured))], axis=0)
        code = np.where((code == INTERIOR) & (pinned.any(axis=0) | is_noiseless | is_off), BOUNDARY, code)
        too_large = verdict.fit.z[self.theta] ** 2 > np.reshape(self.variances.resolved, (-1, 1))
        blamed = verdict.blamed.copy()
        code = np.where(too_large.any(axis=0) & (code <= BOUNDARY), STALLED, code)
        blamed[self.theta] = np.where(too_large.any(axis=0), too_large, blamed[self.theta])

        # On a ridge, rounding errors decide where a climb ends and why. The design alone tells if there is one.
        is_doubtful = self.is_open & (is_level | (code > BOUNDARY))
        if is_doubtful.any() and self.variances.hidden and (hidden := self.variances.hidden()).any():
            code, blamed = np.where(is_doubtful, UNIDENTIFIED, code), np.where(is_doubtful, hidden[:-1, None], blamed)
            self.best = self.best._replace(blames_sigma=is_doubtful & hidden[-1])
        return self.best._replace(verdict=verdict._replace(status=code, blamed=blamed))
