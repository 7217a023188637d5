"""Says which files hold a checkpoint's weights, without fetching them."""

from thermo_engine.checkpoint.fields import one_line
from thermo_engine.checkpoint.source import Source
from thermo_engine.errors import InputError

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def has_shards(source: Source) -> bool:
    return not source.files.isdisjoint({_SINGLE, _INDEX})


def find_shards(source: Source) -> list[str]:
    if _SINGLE in source.files:  # As in transformers, this wins over an index left behind by an earlier save.
        return [_SINGLE]
    if _INDEX in source.files:
        return _indexed(source)
    if any(file.endswith(".safetensors") for file in source.files):
        raise InputError(f"{source.name} has neither {_SINGLE} nor {_INDEX}; copy or download the missing file.")
    if any(file.endswith((".bin", ".pt", ".pth", ".ckpt")) for file in source.files):
        raise InputError(
            f"{source.name} has only pickled weights, which can run code when loaded; convert them to safetensors."
        )
    raise InputError(
        f"{source.name} has no {_SINGLE}; download the weights, or use --random-weights to run its shape alone."
    )


def _indexed(source: Source) -> list[str]:
    places = source.read_json(_INDEX).get("weight_map")
    if not places or not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise source.damaged(_INDEX, "no `weight_map` from tensors to files")
    shards = sorted(set(places.values()))
    for shard in shards:
        if any(char in shard for char in "/\\:") or not shard.isprintable() or not shard.endswith(".safetensors"):
            raise InputError(
                f"{source.name}: {_INDEX} names '{one_line(shard)}', which is outside its folder or not a safetensors "
                "file; get the checkpoint from a source that you trust."
            )
        if shard not in source.files:
            raise InputError(f"{source.name}: the shard {one_line(shard)} is missing; copy or download it.")
    return shards
