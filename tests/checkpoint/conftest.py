import json
import shutil

import pytest

from tests.tiny import make_checkpoint


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    made = {}

    def original(family, sharded=False):
        if (family, sharded) not in made:
            made[family, sharded] = make_checkpoint(tmp_path_factory.mktemp(family), family, sharded=sharded)
        return made[family, sharded]

    return original


@pytest.fixture
def checkpoint_folder(originals, tmp_path):
    """Makes a copy of a tiny checkpoint that the test may damage, with keys of its JSON files changed."""

    def copy(family="qwen3", *, sharded=False, **changes_by_file):
        folder = shutil.copytree(originals(family, sharded), tmp_path / family)
        for stem, changes in changes_by_file.items():
            path = folder / f"{stem}.json"
            merged = json.loads(path.read_text(encoding="utf-8")) | changes
            path.write_text(json.dumps({key: value for key, value in merged.items() if value is not ...}))
        return folder

    return copy
