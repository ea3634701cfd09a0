import json
import shutil

import pytest
import safetensors.numpy

from tests import models


class Copy:
    """A copy of a checkpoint that transformers wrote, to be altered."""

    def __init__(self, name, path):
        self.path = shutil.copytree(models.REFERENCE / "models" / name, path)
        self.config = json.loads((path / "config.json").read_text())
        self.tensors = safetensors.numpy.load_file(path / "model.safetensors")

    def write(self, **changes):
        (self.path / "config.json").write_text(json.dumps(self.config | changes))
        safetensors.numpy.save_file(self.tensors, self.path / "model.safetensors")
        return self.path

    def shard(self):
        """Spreads the tensors over two files, and returns the index's map."""
        homes = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(self.tensors)}
        for file in set(homes.values()):
            part = {name: x for name, x in self.tensors.items() if homes[name] == file}
            safetensors.numpy.save_file(part, self.path / file)
        self.index(homes)
        return homes

    def index(self, homes):
        (self.path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


@pytest.fixture
def copy(tmp_path):
    return lambda name="llama3": Copy(name, tmp_path / name)
