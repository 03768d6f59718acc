"""A filter between two batches of rows, and its file."""

import json
import zipfile
from dataclasses import asdict, dataclass

import numpy as np

from chaoscast.assimilation.filter import EnsembleState, FilterSettings
from chaoscast.data.dataset import FloatArray
from chaoscast.errors import ChaoscastError, require_integer, require_number
from chaoscast.io.atomic import PathLike, replace_atomically, require_readable

_ARRAY_NAMES = ("observation_noise", "climatology")


@dataclass(frozen=True, eq=False, repr=False)
class FilterState:
    """A filter after some rows, with the settings that it chose. It is immutable.

    ``Model.update_filter`` returns one. Only ``row_count``, ``observation_noise`` and ``save``
    are public.
    """

    state: EnsembleState
    settings: FilterSettings
    observation_noise: FloatArray  # (variable,)
    climatology: FloatArray  # (column, sample)
    seed: int
    model_checksum: int
    next_time: str | None  # of the row that continues it, if the rows had times

    @property
    def row_count(self) -> int:
        """The number of rows assimilated so far."""
        return self.state.step

    def save(self, path: PathLike) -> None:
        """Write the state as plain arrays, atomically. ``load_filter_state`` reads it.

        Parameters
        ----------
        path : str or path
        """
        entries = [
            self.state[1:],
            asdict(self.settings),
            self.seed,
            self.model_checksum,
            self.next_time,
        ]
        arrays = {name: getattr(self, name) for name in _ARRAY_NAMES}
        with replace_atomically(path) as temporary, temporary.open("wb") as file:
            np.savez(file, entries=json.dumps(entries), ensemble=self.state.ensemble, **arrays)

    def __repr__(self) -> str:
        return f"<FilterState of {self.settings.member_count} members after {self.row_count} rows>"


def load_filter_state(path: PathLike) -> FilterState:
    """Read a state that ``FilterState.save`` wrote. Loading runs no code.

    Parameters
    ----------
    path : str or path

    Returns
    -------
    FilterState
    """
    source = require_readable(path)
    try:
        with np.load(source) as file:
            (norm, misfit, step), entries, seed, checksum, next_time = json.loads(
                str(file["entries"])
            )
            noise, climatology, ensemble = (
                file[x].astype(float) for x in (*_ARRAY_NAMES, "ensemble")
            )
        settings = FilterSettings(**entries | {"noise": tuple(map(float, entries["noise"]))})
        if ensemble.shape != (len(climatology), settings.member_count) or climatology.ndim != 2:
            raise ValueError("its arrays do not fit its settings")
        norm, misfit = (require_number("a statistic", x) for x in (norm, misfit))
        state = EnsembleState(ensemble, norm, misfit, require_integer("the step", step))
        seed = require_integer("the seed", seed, 0)
    except (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise ChaoscastError(
            f"cannot read {path}: it is damaged or not a filter state ({error})"
        ) from error
    return FilterState(state, settings, noise, climatology, seed, checksum, next_time)
