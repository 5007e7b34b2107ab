"""What other tools and editors leave around the data of a weights file, and how deep a tree may be."""

import gzip
import io
import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import serialization

import jaxutils as ju

TREE = {"w": np.arange(3.0)}
TORCH = Path(__file__).parent / "data/pytorch"


def written(save):
    save(file := io.BytesIO())
    return file.getvalue()


FILES = {
    "safetensors": safetensors.numpy.save(TREE),
    "ours": (Path(__file__).parent / "format_v3/tree.safetensors").read_bytes(),
    "msgpack": serialization.to_bytes(TREE),
    "npz": written(lambda file: np.savez(file, **TREE)),
    **{kind: (TORCH / f"linear.{kind}.pt").read_bytes() for kind in ("zip", "legacy", "tar")},
}
SEQUENCES = {
    "pickle": pickle.dumps(TREE),
    "gzip": gzip.compress(pickle.dumps(TREE)),
    "npy": written(lambda file: np.save(file, TREE["w"])),
}


@pytest.fixture
def load(tmp_path):
    def opened(data, loader=ju.load_weights, **options):
        (tmp_path / "file").write_bytes(data)
        return jax.tree.map(np.ndarray.tolist, loader(tmp_path / "file", **options))

    return opened


@pytest.mark.parametrize("kind", FILES | SEQUENCES)
def test_a_line_end_is_passed_over_and_other_data_is_not(load, kind):
    data = (FILES | SEQUENCES)[kind]
    assert load(data + b"\n") == load(data + b"\r\n") == load(data)
    with pytest.raises(ValueError, match="file"):
        load(data + b"\nmore")


@pytest.mark.parametrize("kind", FILES | SEQUENCES)
def test_a_second_object_is_read_or_refused(load, kind):
    if kind in SEQUENCES:
        assert load(SEQUENCES[kind] * 2) == [load(SEQUENCES[kind])] * 2
    else:
        with pytest.raises(ValueError, match="several archives|more data follows|it ends at byte|header describes"):
            load(FILES[kind] * 2)


@pytest.mark.parametrize("trusted", [False, True])
def test_load_haiku_file_drops_no_pickle(load, trusted):
    assert load(SEQUENCES["pickle"] + b"\n", ju.load_haiku_file, trusted=trusted) == {"w": [0, 1, 2]}
    with pytest.raises(ValueError, match="more data follows.*load_weights"):
        load(SEQUENCES["pickle"] * 2, ju.load_haiku_file, trusted=trusted)


@pytest.mark.parametrize("space", [b" ", b"\r\n\t "])
def test_white_space_before_json(load, space):
    header = space + json.dumps({"w": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}).encode()
    assert load(len(header).to_bytes(8, "little") + header + b"\7") == {"w": [7]}
    assert load(space + b'{"width": 3}\n' + SEQUENCES["npy"]) == [[0, 1, 2]]


def nested(depth, wrap=lambda tree: {"a": tree}):
    tree = np.ones(1)
    for _ in range(depth):
        tree = wrap(tree)
    return tree


@pytest.mark.parametrize("depth", [101, 400, 2000, pytest.param(200_000, marks=pytest.mark.slow)])
def test_a_file_past_the_limit_of_nesting(load, depth):
    deep = b"[" * depth + b"]" * depth
    for data in (
        b"\x80\4" + b"]" * depth + b"a" * (depth - 1) + b".",
        b"\x80\4N" + b"\x85" * depth + b".",
        b"\x80\4" + b"}K\0" * depth + b"N" + b"s" * depth + b".",
        b"\x81\xa1a" * depth + b"\0",
        b'{"weight_map": {}, "metadata": ' + deep + b"}",
    ):
        with pytest.raises(ValueError, match="nested.* 100 levels"):
            load(data)


@pytest.mark.parametrize("depth", [201, 600, 5000])
@pytest.mark.parametrize("wrap", [lambda tree: {"a": tree}, lambda tree: [tree]])
def test_a_tree_past_the_limit_of_nesting(tmp_path, depth, wrap):
    ju.save_pytree(nested(200, wrap), tmp_path)
    assert jax.tree.leaves(ju.load_pytree(tmp_path, like=nested(200, wrap))) == [1]
    tree = nested(depth, wrap)
    for call in (
        lambda: ju.save_pytree(tree, tmp_path),
        lambda: ju.Checkpoints(tmp_path).save(1, tree, wait=False),
        lambda: ju.load_pytree(tmp_path, like=tree),
        lambda: ju.import_weights(tree, TREE),
        lambda: ju.import_weights(TREE, tree),
        lambda: ju.export_weights(tree, tmp_path / "out"),
    ):
        with pytest.raises(ValueError, match="nested more than 200 levels"):
            call()
