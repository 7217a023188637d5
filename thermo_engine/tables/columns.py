"""Which of a table's columns plays which role: the usual names, the user's `--column`, and what was read."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache

from thermo_engine.errors import InputError
from thermo_engine.tables.decoding import Source, name_of

Roles = Mapping[str, Sequence[str]]  # Each role's usual columns, in order of preference.
ColumnFlags = str | Sequence[str] | Mapping[str, str] | None  # As `--column` gives them: ROLE=NAME.

PROMPT_COLUMNS = ("prompt", "problem", "question", "messages")

# A wrapper such as {"task": "math", "data": [...]} may have these too, so they do not mark an object as a row.
_FILE_WIDE_ROLES = ("method", "task", "temperature", "thinking", "options")

_LOG = logging.getLogger("thermo_engine")


@lru_cache(maxsize=1024)
def column_key(header: str) -> str:
    """`N Tokens`, `nTokens` and `n_tokens` are one column, as are `τ` and `tau`."""
    return re.sub(r"[\W_]", "", header.casefold()).replace("τ", "tau")


class Columns:
    """The roles of one reading of one table. A column that the user names replaces the role's usual ones."""

    def __init__(self, roles: Roles, flags: ColumnFlags = None) -> None:
        self.named = _parse(flags, roles)  # By role. An empty name says that no column plays it.
        # A column that is named for one role is not guessed for another, though any column may also be the id.
        claimed = {column_key(name) for role, name in self.named.items() if role != "id"}
        self.roles = {role: [n for n in usual if column_key(n) not in claimed] for role, usual in roles.items()}
        self.roles |= {role: [name] if name else [] for role, name in self.named.items()}
        self._taken: dict[str, dict[str, None]] = defaultdict(dict)

    def of(self, role: str) -> Sequence[str]:
        """The columns to look in. A name that is no role stands for itself."""
        return self.roles.get(role, (role,))

    @property
    def known(self) -> list[str]:
        """The names by which a header is told from a title, and a row from a wrapper around rows."""
        names = (name for role, names in self.roles.items() if role not in _FILE_WIDE_ROLES for name in names)
        return [*dict.fromkeys(part for name in names for part in (name, name.partition(".")[0]))]

    def note(self, role: str, header: str) -> None:
        if role in self.roles:
            self._taken[role][header] = None

    def log(self, path: Source) -> None:
        """Says which columns were read, so that a wrong guess shows. The command line prints it on standard error."""
        taken = [f"{role} = {' or '.join(self._taken[role])}" for role in self.roles if role in self._taken]
        _LOG.info("Columns of %s: %s", name_of(path), ", ".join(taken))


def refuse_column_flags(flags: ColumnFlags, source: object) -> None:
    if flags:
        raise InputError(f"--column names the columns of a table, and {source} is not one; leave it out")


def _parse(flags: ColumnFlags, roles: Roles) -> dict[str, str]:
    if isinstance(flags, Mapping):
        flags = [f"{role}={name or ''}" for role, name in flags.items()]
    # A role may also be called by any of its usual columns, as in `question=body`.
    spellings = {column_key(name): role for role, usual in roles.items() for name in usual}
    spellings |= {column_key(role): role for role in roles}
    named: dict[str, str] = {}
    for flag in [flags] if isinstance(flags, str) else flags or ():
        given, equals, name = map(str.strip, str(flag).partition("="))
        if not equals:
            raise InputError(f"--column must be ROLE=NAME, such as prompt=item.body, not {flag!r}")
        if (role := spellings.get(column_key(given))) is None:
            raise InputError(f"--column {flag}: the role must be one of {', '.join(roles)}, not {given!r}")
        if named.setdefault(role, name) != name:
            raise InputError(f"--column gives the role {role} to both `{named[role]}` and `{name}`; keep one")
    return named
